"""Keeping an array in a folder, so that a flush writes about as much as has changed.

The array is its *chunks*, which are runs of rows, with its *patches* applied in order. A patch is some slots
and their values. The newest changes are one more patch, inside the manifest. For each slot, the last patch
that has it is right, and if none has it, its chunk is right.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from replaybank import _saved
from replaybank.storage.circular import SlotArray

PATCHED = "$patched"
INLINE_BYTES = 32 << 10
_CHUNK_BYTES = 1 << 20
_NONE = np.zeros(0, np.int64)

Put = Callable[[_saved.State], str]  # writes a piece, and gives its name
Get = Callable[[Any], _saved.State]  # reads the piece with this name


class Write(NamedTuple):
    """Values for a run of an array's slots, or for some of them."""

    where: slice | np.ndarray
    values: np.ndarray | int


class _Patch(NamedTuple):
    name: str
    slots: np.ndarray


class _Written(NamedTuple):
    """It is replaced whole, so that a flush that fails can be repeated."""

    chunks: dict[int, str]
    patches: tuple[_Patch, ...]
    recent: np.ndarray  # the slots of the patch inside the manifest
    count: int  # type: ignore[assignment]
    unsettled: np.ndarray
    version: object


def _chunk_rows(array: np.ndarray) -> int:
    return max(_CHUNK_BYTES * len(array) // array.nbytes, 1)


def _patch(array: np.ndarray, slots: np.ndarray) -> _saved.State:
    return {"slots": slots.astype(np.uint32), "values": array[slots]}


def _among(slots: np.ndarray, rising: np.ndarray) -> np.ndarray:
    if not len(rising):
        return np.zeros(len(slots), bool)
    return rising[np.minimum(rising.searchsorted(slots), len(rising) - 1)] == slots


def _read_patch(patch: _saved.State, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    slots = _saved.array(patch, "slots", np.uint32, None, written=False).astype(np.int64)
    _saved.expect((np.diff(slots, append=len(array)) > 0).all(), "a patch lies outside its array")
    return slots, _saved.array(patch, "values", array.dtype, len(slots), *array.shape[1:], written=False)


class PatchedArray:
    """Knows what a folder holds of `array`, in which transition `n` has the slot `n % len(array)`."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._written: _Written | None = None
        self._touched: list[np.ndarray] = []
        self._touched_rows = 0
        self._rows = 0  # of the entry that was read

    def touch(self, numbers: np.ndarray) -> None:
        """These transitions' entries are about to change."""
        if self._written is not None:
            self._touched.append(numbers % len(self.array))
            self._touched_rows += len(numbers) + 16
            if self._touched_rows > 2 * len(self.array):  # which bounds the memory that this takes
                self._touched = [np.unique(np.concatenate(self._touched))]
                self._touched_rows = len(self._touched[0])

    def _changed(self, now: SlotArray, count: int) -> np.ndarray | None:
        """The slots that may differ from what was written. None stands for all of them."""
        old = self._written
        size = len(self.array)
        if old is None or old.version != now.version or not 0 <= count - old.count < size // 2:
            return None
        return np.concatenate([np.arange(old.count, count) % size, old.unsettled % size, *self._touched])

    def write(self, now: SlotArray, count: int, rows: int, put: Put) -> _saved.State:
        """Write what has changed of the first `rows`, and give the manifest's entry."""
        array = self.array[:rows]
        step = _chunk_rows(self.array)
        changed = self._changed(now, count)
        if self._written is None or changed is None:
            chunks = {}
            patches = list[_Patch]()
            recent = _NONE
            stale = list(range(-(-rows // step)))
        else:
            chunks = dict(self._written.chunks)
            patches = list(self._written.patches)
            recent = np.union1d(self._written.recent, changed[changed < rows])
            stale, recent = self._spill(array, recent, patches, put)
        for chunk in stale:
            chunks[chunk] = put({"values": array[chunk * step : (chunk + 1) * step]})
        self._written = _Written(chunks, tuple(patches), recent, count, now.unsettled.copy(), now.version)
        self._touched = []
        self._touched_rows = 0
        return {
            PATCHED: list(map(chunks.get, range(-(-rows // step)))),
            "patches": [patch.name for patch in patches],
            "recent": _patch(array, recent),
            "rows": rows,
            "slots": len(self.array),
            "step": step,
        }

    def _spill(
        self, array: np.ndarray, recent: np.ndarray, patches: list[_Patch], put: Put
    ) -> tuple[list[int], np.ndarray]:
        """If the manifest would get too much, give the chunks to write again and add to `patches`."""
        step = _chunk_rows(self.array)
        most = INLINE_BYTES // (array[0].nbytes + 4)
        if len(recent) <= most:
            return [], recent
        patched = [patch.slots for patch in patches]
        if 2 * sum(map(len, patched), len(recent)) > len(array):
            patches.clear()
            return np.unique(np.concatenate([recent, *patched]) // step).tolist(), _NONE
        chunks, counts = np.unique(recent // step, return_counts=True)
        stale = chunks[4 * counts >= step]
        needed = ~np.isin(recent // step, stale)
        for slots in patched:  # an old patch would hide the new chunk
            needed |= _among(recent, slots)
        if len(recent := recent[needed]) > most:
            while patches and len(patches[-1].slots) <= 2 * len(recent):  # so there are few patches
                recent = np.union1d(patches.pop().slots, recent)
            patches.append(_Patch(put(_patch(array, recent)), recent))
            recent = _NONE
        return stale.tolist(), recent

    def names(self) -> list[str]:
        """The pieces that the last entry named."""
        assert self._written is not None
        return [*self._written.chunks.values(), *(patch.name for patch in self._written.patches)]

    def settle(self, now: SlotArray, count: int) -> None:
        """After `read`: the ring that holds the array has this many transitions."""
        assert self._written is not None
        self._written = self._written._replace(
            count=count, unsettled=now.unsettled.copy(), version=now.version
        )

    @classmethod
    def read(
        cls, entry: _saved.State, get: Get, earlier: "PatchedArray | None" = None
    ) -> tuple["PatchedArray", np.ndarray, list[Write] | None]:
        """The `PatchedArray` of a manifest's entry, and the rows that were written.

        If the array of an `earlier` entry can serve again, it is left as it is for now. The writes
        that bring it up to date are then given too, and only the pieces that they need are read.
        """
        slots = _saved.integer(entry, "slots", 1, 1 << 32)
        rows = _saved.integer(entry, "rows", 1, slots)
        step = _saved.integer(entry, "step", 1, 1 << 32)
        like = _saved.field(_saved.field(entry, "recent", dict), "values", np.ndarray)
        _saved.expect(like.ndim and 0 not in like.shape[1:], "an array has no rows")
        form = (slots, *like.shape[1:]), like.dtype
        if (
            earlier is not None
            and earlier._rows <= rows
            and (earlier.array.shape, earlier.array.dtype) == form
        ):
            patched = cls(earlier.array)
            old = earlier._written
        else:
            patched = cls(np.zeros(*form))
            old = None
        _saved.expect(step == _chunk_rows(patched.array), "an array's chunks have another size")
        patched._rows = rows
        writes = patched._writes(entry, get, old or _Written({}, (), _NONE, 0, _NONE, None))
        if old is None:
            patched.apply(writes)
        return patched, patched.array[:rows], None if old is None else writes

    def _writes(self, entry: _saved.State, get: Get, old: _Written) -> list[Write]:
        """What turns the array of `old` into that of the entry."""
        array = self.array[: self._rows]
        step = _chunk_rows(self.array)
        names = _saved.field(entry, "patches", list)
        kept = [
            patch
            for patch, _ in takewhile(lambda x: x[0].name == x[1], zip(old.patches, names, strict=False))
        ]
        added = [_read_patch(get(name), array) for name in names[len(kept) :]]
        added.append(_read_patch(entry["recent"], array))
        chunks = {at: name for at, name in enumerate(_saved.field(entry, PATCHED, list)) if name is not None}

        stale = {at for at in chunks.keys() | old.chunks.keys() if chunks.get(at) != old.chunks.get(at)}
        for uncovered in (old.recent, *(patch.slots for patch in old.patches[len(kept) :])):
            for slots, _ in added:
                uncovered = uncovered[~_among(uncovered, slots)]
            stale.update(np.unique(uncovered // step).tolist())

        writes = []
        for at in sorted(stale):
            start = at * step
            stop = min((at + 1) * step, len(array))
            if at in chunks:
                values = _saved.array(
                    get(chunks[at]), "values", array.dtype, None, *array.shape[1:], written=False
                )
                _saved.expect(len(values) <= stop - start, "the pieces of an array do not match")
                writes.append(Write(slice(start, start + len(values)), values))
                start += len(values)
            writes.append(Write(slice(start, stop), 0))
        for patch in kept:
            bounds = [patch.slots.searchsorted([at * step, (at + 1) * step]) for at in stale]
            if parts := [slice(low, high) for low, high in bounds if low < high]:
                values = get(patch.name)["values"]
                writes += [Write(patch.slots[part], values[part]) for part in parts]
        writes += [Write(*patch) for patch in added]

        patches = (
            *kept,
            *(_Patch(name, slots) for name, (slots, _) in zip(names[len(kept) :], added, strict=False)),
        )
        self._written = _Written(chunks, patches, added[-1][0], -(1 << 62), _NONE, None)
        return writes

    def apply(self, writes: list[Write]) -> None:
        for where, values in writes:
            self.array[where] = values
