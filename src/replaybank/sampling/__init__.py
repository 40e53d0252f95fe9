"""Which transitions make a batch. Samplers see indices, rewards and flags, never observations."""
