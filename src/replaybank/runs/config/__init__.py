"""What a run is asked to do: its settings and hyperparameters, from flags, files and presets."""
