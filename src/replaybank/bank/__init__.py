"""`Bank`, and the ring of transitions behind it. Nothing here imports torch or SB3."""
