"""Figures and plots about runs and their buffers."""
