"""Reading the observations in a buffer pickled in format version 1 or 2. Such pickles name `Lanes`."""

from typing import Any

import numpy as np

from replaybank._saved import check_version
from replaybank.bank.owners.indexed_ring import IndexedRing
from replaybank.legacy.rows import flat_store
from replaybank.storage.base import Geometry


def _ring_of(state: dict[str, Any], written: int, form: tuple[Any, ...]) -> IndexedRing:
    """For reading only: a store to which so many rows had been `written`."""
    rows, lanes, shape, dtype, sides = form
    ring = IndexedRing(Geometry(rows * lanes, lanes, shape, dtype, sides))
    count = written * lanes
    ring.restore_stores([flat_store(state, ring.geometry)], max(count - ring.capacity, 0), count)
    return ring


class Lanes:
    """One store that all sub-buffers shared, and one for each sub-buffer that had fallen behind the others.

    `_places` gives each index a row of the shared store, or `rows` plus a row of its sub-buffer's own store.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        self._rows, self._lanes, self.shape, self.dtype, self.sides = form = state["ring"]
        self._shared = _ring_of(state["shared"][0], state["shared"][1], form)
        own_form = self._rows, 1, self.shape, self.dtype, self.sides
        self._own = {
            lane: _ring_of(store, written, own_form) for lane, (store, written) in state["own"].items()
        }
        self._places = state["maps"][0]

    def read(self, indices: np.ndarray) -> list[np.ndarray]:
        """Every side of the transitions at a vector of indices."""
        places = self._places[indices].astype(np.int64)
        lanes = indices // self._rows
        missing = (places < 0) | (places >= self._rows)
        sides = self._shared.fetch_slots(places * self._lanes + lanes, np.arange(self.sides), missing)[0](1)
        for lane, own in self._own.items():
            if len(moved := np.flatnonzero((places >= self._rows) & (lanes == lane))):
                for side, values in zip(sides, own.read_slots(places[moved] - self._rows), strict=True):
                    side[moved] = values
        return sides
