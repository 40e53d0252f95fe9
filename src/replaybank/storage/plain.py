"""Observations too small to gain from compression, in plain arrays."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replaybank import _core, _saved
from replaybank._core import as_bytes, set_together
from replaybank.storage import circular
from replaybank.storage.base import NEXT, NOWHERE, OBS, Compressed, Geometry, Order, Output, Pending, Store
from replaybank.storage.circular import runs
from replaybank.storage.interrupts import run_to_completion

NAMES = ("observations", "next_observations")
_NO_LINKS = np.zeros(0, np.int32)
_MIN_LINKED_BYTES = 16  # A link takes four.


def copied_into(found: list[np.ndarray], threads: int, into: Output | None = None) -> list[np.ndarray]:
    """With its first argument bound, the `Pending` of arrays that are there already."""
    if into is None:
        return found
    sides = [
        np.ndarray(x.shape, x.dtype, into.out, into.begin + n * into.stride) for n, x in enumerate(found)
    ]
    for side, array in zip(sides, found, strict=True):
        side[...] = array
    return sides


class PlainStore(Store):
    """One array for each side, indexed by a transition's number modulo the capacity.

    With `links`, each observation is stored once, as `cpp/storage/plain.h` describes. The second array then
    has only the next observations that no later transition begins with, in its first rows.
    """

    arrays: list[np.ndarray]
    links = _NO_LINKS
    _writer: _core.PlainWriter | _core.LinkedWriter
    _is_lent = False  # whether a user holds `arrays`, and may write to them at any time

    def __init__(self, geometry: Geometry, may_link: bool = False) -> None:
        super().__init__(geometry)
        self._may_link = may_link and geometry.sides == 2 and geometry.obs_bytes >= _MIN_LINKED_BYTES
        self.clear()

    def _zeros(self) -> np.ndarray:
        return np.zeros((self.geometry.capacity, *self.geometry.shape), self.geometry.dtype)

    def _hold(self, arrays: list[np.ndarray], links: np.ndarray = _NO_LINKS, count: int = 0) -> None:
        n_envs = self.geometry.n_envs
        writer = _core.LinkedWriter(arrays, links, count) if len(links) else _core.PlainWriter(arrays, n_envs)
        set_together(
            self, arrays=arrays, links=links, _writer=writer, prepare=writer.prepare, commit=writer.commit
        )

    def _rows_aside(self) -> int:
        assert isinstance(self._writer, _core.LinkedWriter)
        return self._writer.rows_aside

    def clear(self) -> None:
        is_linked = self._may_link and not self._is_lent
        links = np.zeros(self.geometry.capacity * is_linked, np.int32)
        self._hold([self._zeros() for _ in range(self.geometry.sides)], links)

    def grow(self, capacity: int, count: int) -> None:
        counts = count, self._rows_aside() if len(self.links) else count
        arrays = [circular.grown(array, capacity, n) for array, n in zip(self.arrays, counts, strict=False)]
        links = circular.grown(self.links, capacity, count) if len(self.links) else _NO_LINKS
        run_to_completion(self._hold, arrays, links, count)
        self.geometry = replace(self.geometry, capacity=len(arrays[OBS]))

    def seal(self) -> None:
        if not len(self.links):
            self._hold(self.arrays)

    def lend(self, count: int) -> list[np.ndarray]:
        """An array for each side, which a user may write to from now on. Hold the ring's lock."""
        if len(self.links):
            following = self._zeros()
            geometry = self.geometry
            for slots in runs(0, min(count, geometry.capacity), geometry.obs_bytes, geometry.capacity):
                following[slots] = self.read(2 * slots + NEXT)
            self._hold([self.arrays[OBS], following])
        self._is_lent = True
        return self.arrays

    def prepare_recorded(
        self, first: int, size: int, sides: Sequence[np.ndarray] | Compressed
    ) -> Sequence[np.ndarray]:
        arrays = sides.decoded(size) if isinstance(sides, Compressed) else sides
        self._writer.prepare_recorded(first, size, arrays)
        return arrays

    def fetch(self, places: np.ndarray, order: Order = False) -> Pending:
        """It copies them now, since the next add may overwrite them."""
        return partial(copied_into, _core.take_observations(self.arrays, self.links, places))

    def memory(self) -> Counter[str]:
        arrays = self.arrays
        if len(self.links):  # The rows that have never been written take none.
            arrays = [arrays[OBS], arrays[NEXT][: self._rows_aside()], self.links]
        size = sum(array.nbytes for array in arrays)
        return Counter({"plain observations": size, "working memory": self._writer.nbytes})

    def slot_arrays(self, count: int) -> list[circular.SlotArray]:
        return [] if self._is_lent or len(self.links) else list(map(circular.SlotArray, self.arrays))

    def state(self, count: int) -> _saved.State:
        if len(self.links):
            aside = self.arrays[NEXT][: self._rows_aside()]
            return {NAMES[OBS]: self.arrays[OBS][:count], "links": self.links[:count], "aside": aside}
        return {name: array[:count] for name, array in zip(NAMES, self.arrays, strict=False)}

    def restore(self, state: _saved.State, oldest: int, count: int) -> None:
        geometry = self.geometry
        if not (isinstance(state, dict) and "links" in state):
            named = zip(NAMES, self.arrays, strict=False)
            return self._hold([circular.restored(state, name, array, count) for name, array in named])
        links = circular.restored(state, "links", np.zeros(geometry.capacity, np.int32), count)
        rows = len(_saved.array(state, "aside", geometry.dtype, None, *geometry.shape, written=False))
        written = min(count, geometry.capacity)
        is_inside = -rows <= links[:written].min(initial=0) and links[:written].max(initial=-1) < written
        _saved.expect(is_inside and rows <= written and geometry.sides == 2, "an observation is not there")
        obs = circular.restored(state, NAMES[OBS], self._zeros(), count)
        self._hold([obs, circular.restored(state, "aside", self._zeros(), rows)], links, count)


class OneArrayStore(PlainStore):
    """Half the memory, as with SB3's `optimize_memory_usage`: a next observation goes where that
    environment's following observation will. If the two then differ, the next observation is kept aside.

    Every add must be one step of all the environments, and the oldest step's observations are overwritten.
    """

    def _hold(self, arrays: list[np.ndarray], links: np.ndarray = _NO_LINKS, count: int = 0) -> None:
        _saved.expect(not len(links), "its observations do not match its options")
        set_together(self, arrays=arrays, _writer=_core.PlainWriter(arrays, self.geometry.n_envs))

    def clear(self) -> None:
        self._hold([self._zeros()])
        self._aside: dict[int, np.ndarray] = {}  # by transition, oldest first

    def prepare(
        self, first: int, envs: np.ndarray, sides: Sequence[np.ndarray], newest: np.ndarray
    ) -> np.ndarray:
        start = first % self.geometry.capacity
        follows = (as_bytes(self.arrays[OBS][start : start + len(envs)]) == as_bytes(sides[OBS])).all(axis=1)
        if first:
            for env in np.flatnonzero(~follows).tolist():
                self._aside[first - len(envs) + env] = np.array(self.arrays[OBS][start + env])
        return follows

    def commit(self, first: int, sides: Sequence[np.ndarray]) -> None:
        end = first + self.geometry.n_envs
        _core.write_rows(self.arrays[OBS], first, sides[OBS])
        _core.write_rows(self.arrays[OBS], end, sides[NEXT])
        for number in range(first - self.geometry.capacity, end - self.geometry.capacity):
            self._aside.pop(number, None)

    def fetch(self, places: np.ndarray, order: Order = False) -> Pending:
        is_next = (places != NOWHERE) & (places & 1 == NEXT)
        found = super().fetch(np.where(is_next, places - 1 + 2 * self.geometry.n_envs, places))(1)
        for (item, column), place in zip(
            np.argwhere(is_next).tolist(), places[is_next].tolist(), strict=True
        ):
            if place >> 1 in self._aside:
                found[column][item] = self._aside[place >> 1]
        return partial(copied_into, found)

    def memory(self) -> Counter[str]:
        return super().memory() + Counter(frames=len(self._aside) * self.geometry.obs_bytes)

    def slot_arrays(self, count: int) -> list[circular.SlotArray]:
        return []  # it is written ahead of the count

    def state(self, count: int) -> _saved.State:
        geometry = self.geometry
        aside = np.array(list(self._aside.values()), geometry.dtype).reshape(
            len(self._aside), *geometry.shape
        )
        numbers = np.array(list(self._aside), np.int64)
        return super().state(count + geometry.n_envs) | {"aside": aside, "aside_numbers": numbers}

    def restore(self, state: _saved.State, oldest: int, count: int) -> None:
        geometry = self.geometry
        super().restore(state, oldest, count + geometry.n_envs)
        numbers = _saved.array(state, "aside_numbers", np.int64, None)
        aside = _saved.array(state, "aside", geometry.dtype, len(numbers), *geometry.shape)
        self._aside = dict(zip(numbers.tolist(), aside, strict=True))
