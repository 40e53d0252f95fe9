"""Which transitions make a batch. Samplers see numbers, rewards and marks, never observations."""
