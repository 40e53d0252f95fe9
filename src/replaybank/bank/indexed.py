"""Observations by index, for a library that chooses its own indices and may overwrite them in any order.

Every write goes to the end of one main ring, which is as large as the range of indices. While indices are
overwritten oldest first, the ring passes each transition just as it is replaced, and nothing else happens.
Otherwise the ring reaches transitions that are still live, and these move to small spill rings, which never
wrap. A spill ring is dropped when nothing in it is live, and emptied into a newer one when less than half is.
So at most about three times as many transitions are kept as there are indices.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from replaybank import _saved
from replaybank._core import as_bytes, set_together
from replaybank._saved import VERSION, check_version
from replaybank.bank.owners.indexed_ring import DEAD, IndexedRing
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS
from replaybank.storage.base import Geometry
from replaybank.storage.interrupts import run_to_completion
from replaybank.storage.locks import new_lock
from replaybank.storage.outlet import HOST, Outlet
from replaybank.storage.piece import detached

_UNWRITTEN = 0
_MAIN = 1
_FIRST_SPILL = 2
_MAX_RINGS = 64
_SPILLS_PER_RING = 8
_MIN_SPILL = 64
_QUICK_TO_REWRITE = 4096  # transitions


def last_of_each(indices: np.ndarray) -> np.ndarray | slice:
    """Selects the last appearance of each index, in the order given."""
    if len(indices) < 2 or (indices[1:] > indices[:-1]).all():
        return slice(None)
    from_the_end = np.unique(indices[::-1], return_index=True)[1]
    return slice(None) if len(from_the_end) == len(indices) else np.sort(len(indices) - 1 - from_the_end)


class Indexed:
    """For each of `size` indices, one array (`sides=1`) or an observation and the next one (`sides=2`).

    The caller checks indices, shapes and dtypes. An index that was never written reads as zeros.

    :param lanes: how many environments to expect. Frames are shared between the transitions of one lane.
    :param lock: one from `new_lock`, for an owner that guards other things with it too
    """

    def __init__(
        self,
        size: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        sides: int,
        lanes: int = 1,
        lock: threading.RLock | None = None,
    ) -> None:
        self.size = size
        self.shape = shape
        self.dtype = dtype
        self.sides = sides
        self._lock = lock or new_lock()
        self._all_sides = np.arange(sides)
        self._start(Geometry(size, lanes, shape, dtype, sides))

    def _start(self, geometry: Geometry) -> None:
        maps = {"_ring_of": np.zeros(self.size, np.uint8), "_slot_of": np.zeros(self.size, np.int32)}
        set_together(self, **maps, _rings={_MAIN: IndexedRing(geometry, self._lock)})

    _rings: dict[int, IndexedRing]
    _ring_of: np.ndarray  # by index, a key of `_rings`
    _slot_of: np.ndarray

    def clear(self) -> None:
        with self._lock:
            self._start(self._rings[_MAIN].geometry)

    def fetch(
        self, indices: np.ndarray, side: int | None = None, outlet: Outlet = HOST
    ) -> Callable[[int], list[Any]]:
        """Begin to read one side, or all, at a vector of indices. Later writes do not change the result."""
        sides = self._all_sides if side is None else self._all_sides[side : side + 1]
        with self._lock:
            rings = self._ring_of[indices]
            slots = self._slot_of[indices]
            elsewhere = rings != _MAIN
            spilled = []
            fetched = self._rings[_MAIN].fetch_slots(
                slots, sides, elsewhere if elsewhere.any() else None, outlet
            )
            for name in set(rings[elsewhere].tolist()) - {_UNWRITTEN} if len(self._rings) > 1 else ():
                spilled.append(np.flatnonzero(rings == name))
                fetched += self._rings[name].fetch_slots(slots[spilled[-1]], sides, None, outlet)

        def finish(threads: int) -> list[Any]:
            (found, *others), places = outlet.finish(fetched, None, spilled, threads)
            for at, values in zip(places, others, strict=True):
                for target, side in zip(found, values, strict=True):
                    target[at] = side
            return found

        return finish

    def read(self, indices: np.ndarray, side: int | None = None) -> list[np.ndarray]:
        """One side, or all, at indices of any shape."""
        return [each.reshape(indices.shape + self.shape) for each in self.fetch(indices.ravel(), side)(1)]

    def write(self, indices: np.ndarray, lanes: np.ndarray, sides: Sequence[np.ndarray]) -> None:
        """Store transitions in the order given. If an interrupt arrives, all of them are stored or none."""
        kept = last_of_each(indices)
        indices = indices[kept]
        lanes = lanes[kept]
        sides = [side[kept] for side in sides]
        with self._lock:
            self._widen(int(lanes.max(initial=0)) + 1)
            self._in_parts(len(indices), lambda at: self._add(indices[at], lanes[at], [s[at] for s in sides]))

    def update(self, indices: np.ndarray, changes: Mapping[int, np.ndarray]) -> None:
        """Like `write`, for some of the sides. Transitions that would not change are left where they are."""
        kept = last_of_each(indices)
        indices = indices[kept]
        changes = {side: values[kept] for side, values in changes.items()}

        def change(at: slice) -> None:
            sides = self.read(indices[at])
            differs = np.zeros(len(sides[0]), bool)
            for side, values in changes.items():
                differs |= (as_bytes(sides[side]) != as_bytes(values[at])).any(axis=1)
                sides[side] = values[at]
            if len(changed := indices[at][differs]):
                self._add(changed, self._lanes_of(changed), [side[differs] for side in sides])

        with self._lock:
            self._in_parts(len(indices), change)

    def _in_parts(self, length: int, action: Callable[[slice], None]) -> None:
        parts = deque(self._rings[_MAIN].parts(length))

        def work() -> None:
            while parts:
                action(parts[0])
                parts.popleft()

        run_to_completion(work)

    def _lanes_of(self, indices: np.ndarray) -> np.ndarray:
        lanes = np.zeros(len(indices), np.int64)
        for name, ring in self._rings.items():
            here = self._ring_of[indices] == name
            lanes[here] = ring.lanes[self._slot_of[indices[here]]]
        return lanes

    def _live(self, name: int, slots: np.ndarray | None = None) -> np.ndarray:
        """Those of a ring's slots, or of these, that an index still leads to."""
        slots = self._rings[name].written() if slots is None else slots
        owners = self._rings[name].owners[slots]
        return slots[(self._ring_of[owners] == name) & (self._slot_of[owners] == slots)]

    def _add(self, indices: np.ndarray, lanes: np.ndarray, sides: Sequence[np.ndarray]) -> None:
        main = self._rings[_MAIN]
        passed = np.arange(max(main.count, self.size), main.count + len(indices)) % self.size
        passed = passed[main.owners[passed] != indices[len(indices) - len(passed) :]]
        if len(passed):
            passed = self._live(_MAIN, passed)
            passed = passed[~np.isin(main.owners[passed], indices)]
            self._spill(main, passed)
        self._append(_MAIN, indices, lanes, sides)
        if len(self._rings) > 1:
            self._tidy(is_spilling=len(passed) > 0)

    def _append(self, name: int, indices: np.ndarray, lanes: np.ndarray, sides: Sequence[np.ndarray]) -> None:
        target = self._rings[name]
        live = {}
        slots = np.arange(target.count, target.count + len(indices)) % target.capacity
        if len(self._rings) > 1:  # only spill rings count what is live
            gains = -np.bincount(self._ring_of[indices], minlength=_MAX_RINGS)
            gains[name] += len(indices)
            live = {ring: ring.live + int(gains[key]) for key, ring in self._rings.items() if key != _MAIN}

        def point_there() -> None:
            self._ring_of[indices] = name
            self._slot_of[indices] = slots
            for ring, number in live.items():
                ring.live = number

        target.append(indices, lanes, sides, point_there)

    def _spill_geometry(self) -> Geometry:
        capacity = max(-(-self.size // _SPILLS_PER_RING), min(self.size, _MIN_SPILL))
        return replace(self._rings[_MAIN].geometry, capacity=capacity)

    def _spill(self, source: IndexedRing, slots: np.ndarray) -> None:
        while len(slots):
            name = next((k for k, r in self._rings.items() if k != _MAIN and r.count < r.capacity), None)
            if name is None:
                name = next(key for key in count(_FIRST_SPILL) if key not in self._rings)
                self._rings[name] = IndexedRing(self._spill_geometry(), self._lock)
            ring = self._rings[name]
            moved = slots[next(ring.parts(len(slots)))][: ring.capacity - ring.count]
            self._append(name, source.owners[moved], source.lanes[moved], source.read_slots(moved))
            if ring.count == ring.capacity:
                ring.seal()
            slots = slots[len(moved) :]

    def _tidy(self, is_spilling: bool) -> None:
        for name, ring in list(self._rings.items())[1:]:
            if ring.count == ring.capacity and 2 * ring.live < ring.count:
                self._spill(ring, self._live(name))
                del self._rings[name]
            elif not ring.live and not is_spilling:  # else the next write would only build it again
                del self._rings[name]

    def _widen(self, lanes: int) -> None:
        """A store's lanes are fixed, so more lanes take a new main ring. Doubling keeps that rare."""
        old = self._rings[_MAIN]
        if lanes <= old.geometry.n_envs:
            return
        if old.count > _QUICK_TO_REWRITE:
            lanes = min(max(lanes, 2 * old.geometry.n_envs), MAX_ENVS)
        new = IndexedRing(replace(old.geometry, n_envs=lanes), self._lock)
        slots = self._live(_MAIN)
        for at in new.parts(len(slots)):
            new.append(old.owners[slots[at]], old.lanes[slots[at]], old.read_slots(slots[at]), lambda: None)

        def swap() -> None:
            self._rings[_MAIN] = new
            self._slot_of[old.owners[slots]] = np.arange(len(slots))

        run_to_completion(swap)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(x.nbytes for x in self._rings.values()) + self._ring_of.nbytes + self._slot_of.nbytes

    def state(self) -> _saved.State:
        """Dicts, lists, JSON values and arrays. Some arrays are its own: use them before the next write."""
        with self._lock:
            rings = [ring.state(self._live(name)) for name, ring in self._rings.items()]
        form = {"size": self.size, "shape": list(self.shape), "dtype": self.dtype.str, "sides": self.sides}
        return {"version": VERSION, "rings": rings} | form

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return Indexed.from_state, (detached(self.state()),)

    @classmethod
    def from_state(cls, state: _saved.State, lock: threading.RLock | None = None) -> Indexed:
        """Check a `state`, and take over its arrays."""
        check_version(state)
        size = _saved.integer(state, "size", 1, MAX_TRANSITIONS)
        sides = _saved.integer(state, "sides", 1, 2)
        shape = _saved.field(state, "shape", list)
        rings = _saved.field(state, "rings", list)
        dtypes = {dtype.str: dtype for dtype in map(np.dtype, "?bBhHiIqQefdg")}
        _saved.expect(_saved.field(state, "dtype", str) in dtypes, "its observations are not numbers")
        _saved.expect(all(type(n) is int and n >= 0 for n in shape), "its observations' shape is not valid")
        _saved.expect(0 < len(rings) < _MAX_RINGS // 2, f"it has {len(rings)} rings")
        indexed = cls(size, tuple(shape), dtypes[state["dtype"]], sides, lock=lock)
        held = 0
        for name, saved in enumerate(rings, _MAIN):
            geometry = indexed._rings[_MAIN].geometry if name == _MAIN else indexed._spill_geometry()
            ring = indexed._rings[name] = IndexedRing.from_state(saved, geometry, indexed._lock)
            _saved.expect(name == _MAIN or ring.count <= ring.capacity, "a spill ring has wrapped")
            owners = ring.owners[: ring.count]
            _saved.expect(((owners >= DEAD) & (owners < size)).all(), "it holds an index past its size")
            slots = np.flatnonzero(owners != DEAD)
            indexed._ring_of[owners[slots]] = name
            indexed._slot_of[owners[slots]] = slots
            ring.live = len(slots)
            held += len(slots)
        _saved.expect(np.count_nonzero(indexed._ring_of) == held, "it holds an index twice")
        return indexed
