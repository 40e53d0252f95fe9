"""Observations with no next observations, as the rollout and record buffers keep them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank import _saved
from replaybank.bank.arguments import thread_count
from replaybank.legacy.rows import flat_stores
from replaybank.sampling.chain import NONE
from replaybank.schema.tree import observation_tree
from replaybank.storage.base import Geometry
from replaybank.storage.observations import ObservationRing
from replaybank.storage.piece import detached


class FrameRing(ObservationRing):
    def __init__(
        self,
        space: spaces.Space,
        rows: int,
        n_envs: int,
        compression: str = "auto",
        threads: int | None = None,
    ) -> None:
        self._arguments = space, rows, n_envs, compression, threads
        self.observation = observation_tree(space)
        self.threads = thread_count(threads)
        leaves = self.observation.leaves
        super().__init__([Geometry(rows * n_envs, n_envs, x.shape, x.dtype, 1) for x in leaves], compression)
        self._envs = np.arange(n_envs)
        self._newest = np.full(n_envs, NONE)

    @property
    def rows(self) -> int:
        """So many have been added."""
        return self.count // len(self._envs)

    def add(self, arrays: list[np.ndarray], rest: Callable[[], None]) -> None:
        """Store a row and the `rest` of its step, or neither. `rest` is as `_record`."""
        with self.writing:
            self._append(self._envs, [(array,) for array in arrays], self._newest, rest)

    def _record(self, first: int, follows: np.ndarray, rest: Callable[[], None]) -> None:
        rest()

    def state(self, rows: int) -> _saved.State:
        """Of the first rows. Hold both locks until its arrays have been used."""
        return {"version": _saved.VERSION, "observations": self.store_states(rows * len(self._envs))}

    def restore(self, state: _saved.State, rows: int) -> None:
        """From the saved state of a buffer to which so many rows had been added."""
        count = rows * len(self._envs)
        geometries = [store.geometry for store in self.stores]
        self.restore_stores(flat_stores(state, geometries), max(count - geometries[0].capacity, 0), count)

    def rewind(self, rows: int) -> None:
        """Keep only the first rows. Hold `writing`."""
        with self.lock:
            self.restore(detached(self.state(rows)), rows)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.writing, self.lock:
            state = detached(self.state(self.rows)) | {"rows": self.rows}
        return FrameRing, self._arguments, state

    def __setstate__(self, state: _saved.State) -> None:
        self.restore(state, state["rows"])
