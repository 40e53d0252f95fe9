"""One store for rings that need not advance together, as Tianshou's sub-buffers need not."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaybank.bank.versions import FIRST_FLAT_VERSION, VERSION, check_version, flat_store
from replaybank.buffers.rows import numbers_at
from replaybank.storage.base import NOWHERE, Geometry
from replaybank.storage.stores import Stores

_NOWHERE = -1


@dataclass(frozen=True)
class Ring:
    rows: int
    n_envs: int
    shape: tuple[int, ...]
    dtype: np.dtype
    sides: int


class _Rows:
    """A store to which all lanes add together."""

    def __init__(self, ring: Ring) -> None:
        self._geometry = Geometry(ring.rows * ring.n_envs, ring.n_envs, ring.shape, ring.dtype, ring.sides)
        self._stores, self._lanes, self.count = Stores([self._geometry]), np.arange(ring.n_envs), 0

    def clear(self) -> None:
        self._stores.clear()
        self.count = 0

    def add(self, *sides: np.ndarray) -> None:
        first = self.count * len(self._lanes)
        self._stores.prepare(first, self._lanes, [sides], self._lanes + first - len(self._lanes))
        self._stores.commit(first, [sides])
        self.count += 1

    def read(self, slots: np.ndarray, envs: np.ndarray, sides: list[int]) -> list[np.ndarray]:
        n_envs = len(self._lanes)
        numbers = numbers_at(slots, envs, n_envs, self._geometry.capacity, self.count * n_envs)
        return self._stores.fetch(np.maximum(2 * numbers[:, None] + sides, NOWHERE))[0](1)

    @property
    def nbytes(self) -> int:
        return self._stores.memory().total()

    def state(self) -> Any:
        return self._stores.state(self.count * len(self._lanes))[0]

    def restore(self, version: int, state: Any, count: int) -> None:
        state, total = (
            flat_store(state, self._geometry) if version < FIRST_FLAT_VERSION else state,
            count * len(self._lanes),
        )
        self._stores.restore([state], max(total - self._geometry.capacity, 0), total)
        self.count = count


class Lanes:
    """Observations by Tianshou's index, which is `lane * ring.rows + position`.

    All lanes share one store, so that they share its dictionary and a batch is one call. A lane that sits a
    step out repeats its last observation there, which costs no frame. The shared ring can then come round to
    a transition that its lane has yet to overwrite. That one moves to a store of the lane's own, which is
    dropped when the last such transition has been overwritten. While lanes keep in step, nothing moves.
    """

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._shared = _Rows(ring)
        self.clear()

    def clear(self) -> None:
        rows, lanes = self.ring.rows, self.ring.n_envs
        self._shared.clear()
        self._own: dict[int, _Rows] = {}
        self._moved = np.zeros(lanes, np.int64)  # live transitions in each lane's own store
        dtype = np.min_scalar_type(-2 * rows * lanes)
        # By index: a slot of the shared store, or `rows` plus a slot of the lane's own.
        self._places = np.full(rows * lanes, _NOWHERE, dtype)
        self._indices = np.full((rows, lanes), _NOWHERE, dtype)  # by slot of the shared store

    def add(self, indices: np.ndarray, sides: list[np.ndarray]) -> None:
        """Each index is the next of a different lane. The caller has checked the sides."""
        ring, lanes = self.ring, indices // self.ring.rows
        slot = self._shared.count % ring.rows
        self._forget(indices, lanes)
        for lane in np.flatnonzero(self._indices[slot] != _NOWHERE):
            self._move(slot, int(lane))
        if not np.array_equal(lanes, everyone := np.arange(ring.n_envs)):
            newest = self._shared.read(
                np.full(ring.n_envs, (slot - 1) % ring.rows), everyone, [ring.sides - 1]
            )[0]
            given, sides = sides, [newest.copy() for _ in sides]
            for side, values in zip(sides, given, strict=True):
                side[lanes] = values
        self._shared.add(*sides)
        self._places[indices], self._indices[slot, lanes] = slot, indices

    def _forget(self, indices: np.ndarray, lanes: np.ndarray) -> None:
        places = self._places[indices]
        shared = (places != _NOWHERE) & (places < self.ring.rows)
        self._indices[places[shared], lanes[shared]] = _NOWHERE
        for lane in lanes[places >= self.ring.rows]:
            self._moved[lane] -= 1
            if not self._moved[lane]:
                del self._own[lane]

    def _own_store(self) -> _Rows:
        return _Rows(replace(self.ring, n_envs=1))

    def _move(self, slot: int, lane: int) -> None:
        # Transitions move oldest first and a lane has at most `rows`, so its own ring overwrites none alive.
        if lane not in self._own:
            self._own[lane] = self._own_store()
        own, rows = self._own[lane], self.ring.rows
        self._places[self._indices[slot, lane]] = rows + own.count % rows
        self._indices[slot, lane] = _NOWHERE
        self._moved[lane] += 1
        own.add(*self._shared.read(np.array([slot]), np.array([lane]), list(range(self.ring.sides))))

    def read(self, indices: np.ndarray, side: int | None = None) -> list[np.ndarray]:
        """One side or both, in the shape of `indices`. An index never written gives zeros, as in Tianshou."""

        def from_store(store: _Rows, slots: np.ndarray, envs: np.ndarray) -> list[np.ndarray]:
            return store.read(slots, envs, [0, 1] if side is None else [side])

        rows, flat = self.ring.rows, indices.reshape(-1)
        places, lanes = self._places[flat].astype(np.int64), flat // rows
        sides = from_store(self._shared, places % rows, lanes)
        for observations in sides:
            observations[places == _NOWHERE] = 0
        for lane, own in self._own.items():
            if len(moved := np.flatnonzero((places >= rows) & (lanes == lane))):
                found = from_store(own, places[moved] - rows, np.zeros_like(moved))
                for observations, values in zip(sides, found, strict=True):
                    observations[moved] = values
        return [observations.reshape(indices.shape + self.ring.shape) for observations in sides]

    @property
    def nbytes(self) -> int:
        stores = self._shared.nbytes + sum(own.nbytes for own in self._own.values())
        return stores + self._places.nbytes + self._indices.nbytes + self._moved.nbytes

    def __getstate__(self) -> dict[str, Any]:
        ring = self.ring
        return {
            "version": VERSION,
            "ring": (ring.rows, ring.n_envs, ring.shape, ring.dtype, ring.sides),
            "shared": (self._shared.state(), self._shared.count),
            "own": {lane: (own.state(), own.count) for lane, own in self._own.items()},
            "maps": (self._places, self._indices, self._moved),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = check_version(state)
        self.ring = Ring(*state["ring"])
        self._shared = _Rows(self.ring)
        self._shared.restore(version, *state["shared"])
        self._own = {lane: self._own_store() for lane in state["own"]}
        for lane, own in self._own.items():
            own.restore(version, *state["own"][lane])
        self._places, self._indices, self._moved = state["maps"]
