"""The ways out: choosing what makes a batch, and turning that into arrays."""
