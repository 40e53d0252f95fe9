"""A trained policy: opening it, scoring it and recording a video of it."""
