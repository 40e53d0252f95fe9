"""Pickles from before 0.4 name this module."""

from replaybank.bank.owners.frame_ring import FrameRing

__all__ = ["FrameRing"]
