"""Bringing an existing program over to our buffers: its filled buffer, its built model, its arguments."""
