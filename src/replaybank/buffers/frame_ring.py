"""Observations with no next observations, as the rollout and record buffers keep them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank import _saved
from replaybank.bank import versions
from replaybank.bank.arguments import thread_count
from replaybank.bank.interrupts import run_to_completion
from replaybank.bank.locks import new_lock
from replaybank.bank.ring import observation_tree
from replaybank.sampling.chain import NONE
from replaybank.storage.base import Geometry
from replaybank.storage.stores import Stores


class FrameRing:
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
        self.stores = Stores(
            [Geometry(rows * n_envs, n_envs, x.shape, x.dtype, 1) for x in leaves], compression
        )
        self.lock, self.count = new_lock(), 0
        self._envs, self._newest = np.arange(n_envs), np.full(n_envs, NONE)

    def write(self, row: int, arrays: list[np.ndarray], rest: Callable[[], None] = lambda: None) -> None:
        """Store row number `row`, which follows the last or replaces it, and the `rest` of its step."""
        first, sides = row * len(self._envs), [(array,) for array in arrays]

        def commit() -> None:
            self.stores.commit(first, sides)
            rest()
            self.count = first + len(self._envs)

        with self.lock:
            if first > self.count:
                raise ValueError(
                    "`pos` was changed from outside, but rows can only be added in order. Use reset()."
                )
            self.stores.prepare(first, self._envs, sides, self._newest)
            run_to_completion(commit)

    def clear(self) -> None:
        with self.lock:
            self.count = 0
            self.stores.clear()

    def state(self, rows: int) -> list[_saved.State]:
        with self.lock:
            return self.stores.state(rows * len(self._envs))

    def restore(self, state: _saved.State, rows: int) -> None:
        """From the saved state of a buffer, of any version, to which so many rows had been added."""
        saved, count = _saved.field(state, "observations", list), rows * len(self._envs)
        geometries = [store.geometry for store in self.stores.each]
        if state["version"] < versions.FIRST_FLAT_VERSION and len(saved) == len(geometries):
            saved = list(map(versions.flat_store, saved, geometries))
        self.stores.restore(saved, max(count - geometries[0].capacity, 0), count)
        self.count = count

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.count // len(self._envs)
        return (
            FrameRing,
            self._arguments,
            {"version": versions.VERSION, "observations": self.state(rows), "rows": rows},
        )

    def __setstate__(self, state: _saved.State) -> None:
        self.restore(state, state["rows"])
