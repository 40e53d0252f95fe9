"""What a buffer sees of a store."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from math import prod

import numpy as np

from replaybank._saved import State

OBS, NEXT = 0, 1  # the two sides of a row


@dataclass(frozen=True)
class Ring:
    """A ring of rows. A row holds, for each environment, an observation and (with two sides) the next."""

    rows: int
    n_envs: int
    shape: tuple[int, ...]
    dtype: np.dtype
    sides: int = 2

    @property
    def obs_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def plain_bytes(self) -> int:
        """What it takes as plain arrays, which is how SB3 keeps it."""
        return self.rows * self.n_envs * self.sides * self.obs_bytes


class Store(ABC):
    """A ring of observations of one shape and dtype. Row number `n` lies in slot `n % ring.rows`."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.count = 0  # rows added since it was last empty

    @abstractmethod
    def add(self, *sides: np.ndarray) -> None:
        """Add a row. The caller has checked each side's dtype, and that its shape is `(n_envs, *shape)`."""

    @abstractmethod
    def read(self, slots: np.ndarray, envs: np.ndarray, side: int = OBS) -> np.ndarray:
        """The observations at these int64 indices, in new memory. A slot never written holds zeros."""

    def read_pair(self, slots: np.ndarray, next_slots: np.ndarray, envs: np.ndarray) -> list[np.ndarray]:
        """The observations in `slots`, and the next observations in `next_slots`."""
        return [self.read(slots, envs, OBS), self.read(next_slots, envs, NEXT)]

    @abstractmethod
    def follows(self) -> np.ndarray:
        """For each environment, whether the newest row began with the observation that ended the last."""

    @abstractmethod
    def clear(self) -> None:
        """Forget every row."""

    @abstractmethod
    def seal(self) -> None:
        """No row will follow for a while: give back the memory that only adding needs."""

    @abstractmethod
    def memory(self) -> Counter[str]:
        """The bytes held, by part."""

    @property
    def nbytes(self) -> int:
        return self.memory().total()

    @abstractmethod
    def state(self) -> State:
        """The rows, still compressed. The arrays may be the store's own: use them before the next `add`."""

    @abstractmethod
    def restore(self, state: State, count: int) -> None:
        """Fill an empty store from the `state()` of one that had been given `count` rows."""
