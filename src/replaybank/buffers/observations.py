"""A buffer's observations: one store, or one for each key of a Dict."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from replaybank import _saved
from replaybank.buffers import checks
from replaybank.buffers.spaces import MAX_ELEMENTS
from replaybank.storage.base import Ring, Store
from replaybank.storage.factory import make_store

_LEAVES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def _leaf_shape(space: spaces.Space) -> tuple[int, ...]:
    if not isinstance(space, _LEAVES):
        raise ValueError(
            f"Cannot store observations of {space}. Use a Box, Discrete, MultiDiscrete or MultiBinary space, "
            "or one Dict of them; gymnasium's FlattenObservation makes a Box of most others."
        )
    return space.shape or get_obs_shape(space)  # type: ignore[return-value]


class Observations:
    """Takes and gives observations as SB3 has them: an array, or a dict of arrays."""

    def __init__(
        self, space: spaces.Space, rows: int, n_envs: int, sides: int, method: str, shared_next: bool = False
    ) -> None:
        self.keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        leaves = list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]
        rings = [Ring(rows, n_envs, _leaf_shape(leaf), np.dtype(leaf.dtype), sides) for leaf in leaves]
        if not 0 < (elements := sum(prod(ring.shape) for ring in rings)) <= MAX_ELEMENTS:
            raise ValueError(f"An observation must have 1 to {MAX_ELEMENTS:,} elements, not {elements:,}.")
        level = int(method.removeprefix("zstd")) if method.startswith("zstd") else None
        self.stores: list[Store] = [
            make_store(ring, compress=method != "none", zstd_level=level, shared_next=shared_next)
            for ring in rings
        ]
        self._formats = [((n_envs, *ring.shape), ring.dtype) for ring in rings]

    def check(self, name: str, value: Any) -> list[np.ndarray]:
        """One checked array for each store."""
        if self.keys is None:
            return [checks.observation(name, value, *self._formats[0])]
        if not isinstance(value, Mapping) or value.keys() != set(self.keys):
            found = f"has the keys {list(value)}" if isinstance(value, Mapping) else "is not a dict"
            raise ValueError(
                f"{name} {found}, but the observation space has the keys {self.keys}. Fix one of them."
            )
        pairs = zip(self.keys, self._formats, strict=True)
        return [checks.observation(f"{name}[{key!r}]", value[key], *form) for key, form in pairs]

    def add(self, *sides: list[np.ndarray]) -> None:
        for number, store in enumerate(self.stores):
            store.add(*[side[number] for side in sides])

    def read_pair(self, slots: np.ndarray, next_slots: np.ndarray, envs: np.ndarray) -> list[Any]:
        if self.keys is None:
            return self.stores[0].read_pair(slots, next_slots, envs)
        pairs = [store.read_pair(slots, next_slots, envs) for store in self.stores]
        return [self.arrange(side) for side in zip(*pairs, strict=True)]

    def each(self, function: Callable[[Store], Any]) -> Any:
        """`function`'s result for each store, arranged like an observation."""
        return self.arrange([function(store) for store in self.stores])

    def arrange(self, values: Any) -> Any:
        return values[0] if self.keys is None else dict(zip(self.keys, values, strict=True))

    def follows(self) -> np.ndarray:
        return reduce(np.logical_and, [store.follows() for store in self.stores])

    def clear(self) -> None:
        for store in self.stores:
            store.clear()

    def memory(self) -> Counter[str]:
        return sum((store.memory() for store in self.stores), Counter())

    @property
    def plain_bytes(self) -> int:
        return sum(store.ring.plain_bytes for store in self.stores)

    def state(self) -> list[_saved.State]:
        return [store.state() for store in self.stores]

    def restore(self, state: _saved.State, count: int) -> None:
        saved = _saved.field(state, "observations", list)
        _saved.expect(len(saved) == len(self.stores), "the observations do not match their space")
        for store, each in zip(self.stores, saved, strict=True):
            store.restore(each, count)
