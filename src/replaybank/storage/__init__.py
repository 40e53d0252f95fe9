"""The one observation store: which frames make which observation, and when their memory is freed."""
