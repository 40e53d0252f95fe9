"""A training run: its folder, environments, model and logs."""
