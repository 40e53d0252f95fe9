"""SB3's `optimize_memory_usage`: a row's next observation is whatever the following slot holds."""

from collections import Counter
from dataclasses import replace

import numpy as np

from replaybank import _saved
from replaybank.storage.base import NEXT, OBS, Store


class SharedNextStore(Store):
    """Two sides on a one-sided store. The newest next observation hides the slot about to be overwritten."""

    def __init__(self, inner: Store) -> None:
        super().__init__(replace(inner.ring, sides=2))
        self.inner = inner
        self._newest = np.zeros((inner.ring.n_envs, *inner.ring.shape), inner.ring.dtype)

    def add(self, *sides: np.ndarray) -> None:
        self.inner.add(sides[OBS])
        self._newest[...] = sides[NEXT]
        self.count += 1

    def read(self, slots: np.ndarray, envs: np.ndarray, side: int = OBS) -> np.ndarray:
        slots = (slots + side) % self.ring.rows
        observations = self.inner.read(slots, envs)
        hidden = slots == self.count % self.ring.rows
        observations[hidden] = self._newest[envs[hidden]]
        return observations

    def follows(self) -> np.ndarray:
        return np.ones(self.ring.n_envs, bool)

    def clear(self) -> None:
        self.inner.clear()
        self._newest[...] = self.count = 0

    def seal(self) -> None:
        self.inner.seal()

    def memory(self) -> Counter[str]:
        return self.inner.memory() + Counter({"working memory": self._newest.nbytes})

    def state(self) -> _saved.State:
        return self.inner.state() | {"newest": self._newest}

    def restore(self, state: _saved.State, count: int) -> None:
        self._newest = _saved.array(state, "newest", self.ring.dtype, *self._newest.shape)
        self.inner.restore(state, count)
        self.count = count
