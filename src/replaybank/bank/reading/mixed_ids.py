"""A mixture's ids. Each has its bank's place in its high bits, so that no bank takes it for its own."""

import numpy as np

from replaybank.sampling.chain import NONE

_SHIFT = 48
MAX_BANKS = 1 << 14
LOWEST = 1 << _SHIFT
ADVICE = "It is from a Mixture. Pass it to mixture.update or mixture.update_priorities."


def mixed(place: int, ids: np.ndarray) -> np.ndarray:
    return np.where(ids == NONE, NONE, ids + ((place + 1) << _SHIFT))


def places(ids: np.ndarray) -> np.ndarray:
    """It is negative for -1, and for the id of a bank."""
    return np.where(ids == NONE, NONE, (ids >> _SHIFT) - 1)


def own(place: int, ids: np.ndarray) -> np.ndarray:
    """The ids that this bank gave, and -1 in place of the others."""
    return np.where(places(ids) == place, ids % LOWEST, NONE)
