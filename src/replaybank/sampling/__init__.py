"""Which transitions make a batch. Samplers see numbers, rewards and flags, never observations."""
