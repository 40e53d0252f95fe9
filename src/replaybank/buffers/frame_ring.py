"""Observations with no next observations, as the rollout and record buffers keep them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank import _saved
from replaybank.bank.arguments import thread_count
from replaybank.legacy import rows as old_rows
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
        self.observation, self.threads = observation_tree(space), thread_count(threads)
        leaves = self.observation.leaves
        super().__init__([Geometry(rows * n_envs, n_envs, x.shape, x.dtype, 1) for x in leaves], compression)
        self._envs, self._newest = np.arange(n_envs), np.full(n_envs, NONE)

    def write(self, row: int, arrays: list[np.ndarray], rest: Callable[[], None] = lambda: None) -> None:
        """Store row number `row`, which follows the last or replaces it, and the `rest` of its step."""
        first = row * len(self._envs)
        with self.writing, self.lock:
            if first > self.count:
                raise ValueError(
                    "`pos` was changed from outside, but rows can only be added in order. Use reset()."
                )
            self.count = first
            self._append(self._envs, [(array,) for array in arrays], self._newest, rest)

    def _record(self, first: int, follows: np.ndarray, rest: Callable[[], None]) -> None:
        rest()

    def state(self, rows: int) -> list[_saved.State]:
        """Hold both locks until its arrays have been used."""
        return self.store_states(rows * len(self._envs))

    def restore(self, state: _saved.State, rows: int) -> None:
        """From the saved state of a buffer, of any version, to which so many rows had been added."""
        saved, count = _saved.field(state, "observations", list), rows * len(self._envs)
        geometries = [store.geometry for store in self.stores]
        if state["version"] < old_rows.FIRST_FLAT_VERSION and len(saved) == len(geometries):
            saved = list(map(old_rows.flat_store, saved, geometries))
        self.restore_stores(saved, max(count - geometries[0].capacity, 0), count)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.writing, self.lock:
            rows = self.count // len(self._envs)
            state = {"version": _saved.VERSION, "observations": detached(self.state(rows)), "rows": rows}
        return FrameRing, self._arguments, state

    def __setstate__(self, state: _saved.State) -> None:
        self.restore(state, state["rows"])
