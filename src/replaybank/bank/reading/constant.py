"""A column that has one value for every transition, and stores nothing."""

import numpy as np

from replaybank.storage.columns import Column


class Constant(Column):
    """`value` has a first axis of 1. Only `take` may be called."""

    is_plain = False

    def __init__(self, value: np.ndarray) -> None:
        self._value = value

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return np.repeat(self._value, numbers.size, axis=0).reshape(numbers.shape + self._value.shape[1:])
