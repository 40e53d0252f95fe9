"""Pickles from before 0.4 name this module."""

from replaybank.storage.array_view import ObservationView

__all__ = ["ObservationView"]
