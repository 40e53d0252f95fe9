"""Giving the actions of an SB3 buffer as the environment took them."""

import numpy as np
from gymnasium import spaces

from replaybank.schema import action_scales
from replaybank.storage.columns import Column


class Unscaled(Column):
    """Reads a column of SB3's scaled actions. Only `take` may be called."""

    is_plain = False

    def __init__(self, scaled: Column, space: spaces.Space) -> None:
        self._scaled = scaled
        self._space = space

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return action_scales.to_env(self._scaled.take(numbers, slots), self._space)
