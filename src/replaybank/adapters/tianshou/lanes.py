"""Pickles of format versions 1 and 2 name this module."""

from replaybank.legacy.tianshou_lanes import Lanes

__all__ = ["Lanes"]
