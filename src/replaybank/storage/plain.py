"""Observations too small to gain from compression, in plain arrays."""

from collections import Counter

import numpy as np

from replaybank import _saved
from replaybank.storage.base import NEXT, OBS, Ring, Store


def restore_rows(state: _saved.State, name: str, ring_array: np.ndarray, count: int) -> np.ndarray:
    """The ring array whose written rows were saved. `ring_array` is still all zeros."""
    rows = min(count, len(ring_array))
    saved = _saved.array(state, name, ring_array.dtype, rows, *ring_array.shape[1:])
    if rows == len(ring_array):
        return saved
    ring_array[:rows] = saved
    return ring_array


class PlainStore(Store):
    """With `shared_next`, a next observation goes in the following slot, as in `optimize_memory_usage`."""

    _NAMES = ("observations", "next_observations")

    def __init__(self, ring: Ring, shared_next: bool = False) -> None:
        super().__init__(ring)
        self._ahead = int(shared_next)
        self.clear()

    def add(self, *sides: np.ndarray) -> None:
        self.arrays[OBS][self.count % self.ring.rows] = sides[OBS]
        if len(sides) > NEXT:
            self.arrays[-1][(self.count + self._ahead) % self.ring.rows] = sides[NEXT]
        self.count += 1

    def read(self, slots: np.ndarray, envs: np.ndarray, side: int = OBS) -> np.ndarray:
        if side == NEXT and self._ahead:
            return self.arrays[OBS][(slots + 1) % self.ring.rows, envs]
        return self.arrays[side][slots, envs]

    def follows(self) -> np.ndarray:
        ended = self.arrays[-1][(self.count - 2 + self._ahead) % self.ring.rows]
        began = self.arrays[OBS][(self.count - 1) % self.ring.rows]
        return np.array([a.tobytes() == b.tobytes() for a, b in zip(ended, began, strict=True)])

    def clear(self) -> None:
        ring, self.count = self.ring, 0
        shape = (ring.rows, ring.n_envs, *ring.shape)
        self.arrays = [np.zeros(shape, ring.dtype) for _ in range(ring.sides - self._ahead)]

    def seal(self) -> None:
        pass

    def memory(self) -> Counter[str]:
        return Counter({"plain observations": sum(array.nbytes for array in self.arrays)})

    def state(self) -> _saved.State:
        named = zip(self._NAMES, self.arrays, strict=False)
        return {name: array[: self.count + self._ahead] for name, array in named}

    def restore(self, state: _saved.State, count: int) -> None:
        named = zip(self._NAMES, self.arrays, strict=False)
        self.arrays = [restore_rows(state, name, array, count + self._ahead) for name, array in named]
        self.count = count
