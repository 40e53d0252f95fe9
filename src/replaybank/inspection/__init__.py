"""A look inside a saved buffer or a run: its figures, a plot, and an episode as a GIF."""
