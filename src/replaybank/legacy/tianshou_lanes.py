"""Reading the observations of a Tianshou buffer that was pickled in format version 1 or 2."""

from typing import Any

import numpy as np

from replaybank._saved import check_version
from replaybank.legacy.rows import flat_store
from replaybank.storage.base import NOWHERE, Geometry
from replaybank.storage.observations import ObservationRing


class _SavedRing(ObservationRing):
    """For reading only: a store to which so many rows had been `written`."""

    def __init__(self, state: dict[str, Any], written: int, form: tuple[Any, ...]) -> None:
        rows, lanes, shape, dtype, sides = form
        self._geometry = geometry = Geometry(rows * lanes, lanes, shape, dtype, sides)
        super().__init__([geometry])
        count = written * lanes
        self.restore_stores([flat_store(state, geometry)], max(count - geometry.capacity, 0), count)

    def read(self, slots: np.ndarray, missing: np.ndarray | None = None) -> list[np.ndarray]:
        """Every side of each slot. Those that are `missing` read as zeros."""
        last = self.count - 1
        numbers = last - (last - slots) % self._geometry.capacity
        places = 2 * numbers[:, None] + np.arange(self._geometry.sides)
        if missing is not None:
            places[missing] = NOWHERE
        return list(self.stores[0].fetch(places)(1))


class Lanes:
    """One store that all sub-buffers shared, and one for each sub-buffer that had fallen behind the others.

    `_places` gives each index a row of the shared store, or `rows` plus a row of its sub-buffer's own store.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        self._rows, self._lanes, self.shape, self.dtype, self.sides = form = state["ring"]
        self._shared = _SavedRing(state["shared"][0], state["shared"][1], form)
        own_form = self._rows, 1, self.shape, self.dtype, self.sides
        self._own = {
            lane: _SavedRing(store, written, own_form) for lane, (store, written) in state["own"].items()
        }
        self._places = state["maps"][0]

    def read(self, indices: np.ndarray) -> list[np.ndarray]:
        """Every side of the transitions at a vector of indices."""
        places = self._places[indices].astype(np.int64)
        lanes = indices // self._rows
        missing = (places < 0) | (places >= self._rows)
        sides = self._shared.read(places * self._lanes + lanes, missing)
        for lane, own in self._own.items():
            if len(moved := np.flatnonzero((places >= self._rows) & (lanes == lane))):
                for side, values in zip(sides, own.read(places[moved] - self._rows), strict=True):
                    side[moved] = values
        return sides
