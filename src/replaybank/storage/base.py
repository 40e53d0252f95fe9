"""The interface of a store, which keeps observations of one shape and dtype.

Transitions are numbered from 0 in the order that they are added. A store does not count them: its owner says
which number comes next. An observation is named by its *place*, which is `2 * number + side`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaybank._saved import State
from replaybank.storage.circular import SlotArray

OBS, NEXT = 0, 1  # the two sides of a transition
NOWHERE = -1  # a place that reads as zeros

# The order to decode items in: by age, as they are given (True), or as an array lists them.
Order = bool | np.ndarray


class Output(NamedTuple):
    """Memory to decode into: a side's observations lie together, from `begin + side * stride` on."""

    out: np.ndarray
    begin: int
    stride: int


class Pending(Protocol):
    def __call__(self, threads: int, into: Output | None = None) -> list[np.ndarray]:
        """Finish a read, with at most so many threads, and give an array for each column of places."""


@dataclass(frozen=True)
class Geometry:
    """The newest `capacity` transitions, each with an observation and, given two sides, the next one."""

    capacity: int
    n_envs: int
    shape: tuple[int, ...]
    dtype: np.dtype
    sides: int = 2

    @cached_property
    def obs_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @cached_property
    def plain_bytes(self) -> int:
        """What it takes as plain arrays, which is how SB3 keeps it."""
        return self.capacity * self.sides * self.obs_bytes


class Compressed(ABC):
    """Observations on their way from one store to another, which may have to decode them."""

    @abstractmethod
    def decoded(self, size: int) -> list[np.ndarray]:
        """Each side of the first so many."""


class Store(ABC):
    """Adding has two stages. `prepare` may fail or be interrupted, and changes nothing that can be read.
    `commit` is short, and may be repeated if it was interrupted.

    A store has no lock. Its owner lets one thread write at a time, and keeps readers out during `commit`.
    `prepare` and a `Pending` may run beside readers.
    """

    threads = 1  # the most that adding may use
    # `prepare(first, envs, sides, newest)` gets ready to add a transition for each of `envs`, numbered from
    # `first`. The caller has checked each side's shape and dtype. `newest` is the number of each
    # environment's last transition, or -1. The result says, for each transition, whether its observation
    # equals the one that ended that environment's transition before. With one side, it means nothing.
    prepare: Callable[[int, np.ndarray, Sequence[np.ndarray], np.ndarray], np.ndarray]
    # `commit(first, sides)` adds what was prepared, and lets go of the transitions that this pushes out.
    commit: Callable[[int, Any], None]

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    @abstractmethod
    def prepare_recorded(self, first: int, size: int, sides: Any) -> Any:
        """`prepare` for `size` transitions that continue none of the environments' own.

        `sides` are arrays or `Compressed`. The result is what to give `commit` in their place.
        """

    @abstractmethod
    def fetch(self, places: np.ndarray, order: Order = False) -> Pending:
        """Begin to read int64 `places` of shape `(items, 1 or 2)`. An item's places share an environment.

        The places must be held or `NOWHERE`. Consecutive steps decode fastest one after another.
        """

    @abstractmethod
    def clear(self) -> None:
        """Forget every transition."""

    @abstractmethod
    def seal(self) -> None:
        """Nothing will be added for a while: give back the memory that only adding needs."""

    @abstractmethod
    def memory(self) -> Counter[str]:
        """The bytes held, by part."""

    @abstractmethod
    def state(self, count: int) -> State:
        """The store after `count` transitions. The arrays may be its own: use them before the next add."""

    @abstractmethod
    def restore(self, state: State, oldest: int, count: int) -> None:
        """Fill an empty store from a `state`, which must hold the transitions from `oldest` to `count`."""

    @abstractmethod
    def grow(self, capacity: int, count: int) -> None:
        """Have room for at least so many transitions. The `count` so far have not wrapped round."""

    def slot_arrays(self, count: int) -> list[SlotArray]:
        """Those of the arrays in its `state` that only `commit` changes."""
        return []

    def read(self, places: np.ndarray) -> np.ndarray:
        """The observations at a vector of places."""
        return self.fetch(places[:, None])(1)[0]

    def last_places(self, first: int, newest: np.ndarray) -> np.ndarray:
        """For each environment, the observation that ended its last transition, unless that is gone."""
        newest = newest[: self.geometry.n_envs]
        held = newest >= max(first - self.geometry.capacity, 0)
        return np.where(held, 2 * newest + self.geometry.sides - 1, NOWHERE)
