"""One ring of observations inside an `Indexed`, which notes the index and the lane of each transition."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank import _core, _saved
from replaybank.schema.schema import MAX_ENVS
from replaybank.storage import circular
from replaybank.storage.base import NOWHERE, Geometry
from replaybank.storage.observations import ObservationRing
from replaybank.storage.outlet import HOST, Outlet

# The most that a store should be given at once.
_CALL_TRANSITIONS = 256
_CALL_BYTES = 2 << 20
DEAD = -1  # in a saved ring, the owner of a transition that has been overwritten


def _opened(saved: Any) -> Any:
    """A store's list of pieces as their contents."""
    return [piece.contents() for piece in saved] if isinstance(saved, list) else saved


class IndexedRing(ObservationRing):
    """Transition `n` lies in slot `n % capacity`. The owner of the ring knows which slots are still live."""

    def __init__(self, geometry: Geometry, lock: threading.RLock | None = None) -> None:
        super().__init__([geometry], lock=lock)
        self.geometry = geometry
        self.capacity = geometry.capacity
        self.live = 0
        self.owners = np.zeros(self.capacity, np.int32)
        self.lanes = np.zeros(self.capacity, np.min_scalar_type(geometry.n_envs - 1))
        self._newest = np.full(geometry.n_envs, -1, np.int64)
        fitting = _CALL_BYTES // max(geometry.obs_bytes * geometry.sides, 1)
        self._at_once = min(max(min(fitting, _CALL_TRANSITIONS), geometry.n_envs), self.capacity)

    def parts(self, length: int) -> Iterator[slice]:
        """Cut a list of transitions into parts that `append` can take."""
        return (slice(start, start + self._at_once) for start in range(0, length, self._at_once))

    def written(self) -> np.ndarray:
        """The slots that hold a transition, oldest first."""
        return np.arange(max(self.count - self.capacity, 0), self.count) % self.capacity

    def append(
        self, indices: np.ndarray, lanes: np.ndarray, sides: Sequence[np.ndarray], then: Callable[[], None]
    ) -> None:
        """Add transitions and call `then`, or do neither. `then` must be safe to repeat."""
        lanes = lanes.astype(np.int64) % self.geometry.n_envs
        self._append(lanes, [sides], self._newest, (indices, lanes, then))

    def _record(self, first: int, follows: np.ndarray, rest: Any) -> None:
        indices, lanes, then = rest
        _core.write_rows(self.owners, first, indices)
        _core.write_rows(self.lanes, first, lanes)
        self._newest[lanes] = np.arange(first, first + len(lanes))  # of repeated lanes, the last wins
        then()

    def fetch_slots(
        self, slots: np.ndarray, sides: np.ndarray, missing: np.ndarray | None = None, outlet: Outlet = HOST
    ) -> list[Any]:
        """Begin to read these sides of each slot. Slots that are marked as `missing` read as zeros."""
        last = self.count - 1
        numbers = last - (last - slots.astype(np.int64)) % self.capacity
        places = 2 * numbers[:, None] + sides
        if missing is not None:
            places[missing] = NOWHERE
        return outlet.fetch(self.stores, places)

    def read_slots(self, slots: np.ndarray) -> list[np.ndarray]:
        return self.fetch_slots(slots, np.arange(self.geometry.sides))[0](1)

    @property
    def nbytes(self) -> int:
        return self.memory().total() + self.owners.nbytes + self.lanes.nbytes + self._newest.nbytes

    def state(self, live_slots: np.ndarray) -> _saved.State:
        owners = np.full(min(self.count, self.capacity), DEAD, np.int32)
        owners[live_slots] = self.owners[live_slots]
        return {
            "count": self.count,
            "n_lanes": self.geometry.n_envs,
            "owners": owners,
            "lanes": self.lanes[: self.count],
            "store": {name: _opened(value) for name, value in self.store_states(self.count)[0].items()},
        }

    @classmethod
    def from_state(cls, state: _saved.State, geometry: Geometry, lock: threading.RLock) -> IndexedRing:
        """The owners of overwritten transitions come back as DEAD."""
        ring = cls(replace(geometry, n_envs=_saved.integer(state, "n_lanes", 1, MAX_ENVS)), lock)
        ring.count = count = _saved.integer(state, "count", 0, 1 << 60)
        ring.owners = circular.restored(state, "owners", ring.owners, count)
        ring.lanes = circular.restored(state, "lanes", ring.lanes, count)
        _saved.expect(ring.lanes.max() < ring.geometry.n_envs, "a transition is in a lane that is not there")
        oldest = max(count - ring.capacity, 0)
        ring.restore_stores([_saved.field(state, "store", dict)], oldest, count)
        np.maximum.at(ring._newest, ring.lanes[ring.written()], np.arange(oldest, count))
        return ring
