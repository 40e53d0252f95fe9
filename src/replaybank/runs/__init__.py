"""A training run: its settings, folder, logs and checkpoints."""
