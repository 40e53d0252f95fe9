"""The large fields of a bank on disk. Each is a file of rows, which readers map.

A row says whose it is, and has a checksum. `take` checks both after copying it out, so a row that is stale,
torn or damaged is caught whoever reads it.

A writer never touches a row that the manifest counts on. A file has more slots than the bank has room for, so
a new row takes the place of one that is gone. An update goes to the same slot of a second file, or back to
the first, and `copies` says which is current. A flush thus shows all the updates before it in one step.

Each packing has such a pair of files, made when it is first needed. A row goes to the narrowest that holds
all the rows that are written with it.

The ring of a bank with no capacity never wraps round. Its files are lengthened, and no row moves.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from replaybank import _core, _files, _saved
from replaybank._core import PACKINGS, ROW_BROKEN, ROW_HEADER, ROW_OTHER, ROW_SOUND, set_together
from replaybank.disk.mapping import map_file
from replaybank.disk.state_folder import MANIFEST
from replaybank.storage import packed
from replaybank.storage.circular import SlotArray, grown, restored, runs
from replaybank.storage.columns import Column, Damaged, Overwritten
from replaybank.storage.piece import Live

NAMES = re.compile(rf"[0-9]+(\.({'|'.join(PACKINGS)}))?\.(rows|spare)")
_REREADS = 100  # another process may be in the middle of writing a row
_PAUSE = 0.002
_MOST_IN_MEMORY = 64 << 20  # bytes of a field, while it is saved
_NONE = np.zeros(0, np.int64)
_LEAST_SLACK = 256


def slack(capacity: int, n_envs: int) -> int:
    """The most transitions that are added between two flushes, and so the spare slots in a field's file."""
    return max(capacity // 16, n_envs, _LEAST_SLACK)


def slots_for(capacity: int, n_envs: int) -> int:
    return capacity + slack(capacity, n_envs)


class FieldFile(Column):
    """Transition `n` is in slot `n % slots`. A file's number is twice its packing, plus 1 for a spare one.

    :param identity: the bank's, so that another bank's rows do not pass for its own
    :param session: rises with each writer. After a crash, a later one gives the same numbers to other rows.
    :param check: raises if the folder may not be written
    """

    is_plain = False
    blocks = None  # type: ignore[assignment]

    def __init__(
        self,
        stem: Path,
        capacity: int,
        n_envs: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        identity: str,
        session: int,
        check: Callable[[], None],
    ) -> None:
        self.capacity = capacity
        self.shape = shape
        self.dtype = self.kept = dtype
        self._packer = _core.Blocks(1, shape, dtype, 0, packed.EVERY)  # It holds nothing.
        self._row_sizes = self._packer.row_sizes()
        self._n_envs = n_envs
        self._slots = slots_for(capacity, n_envs)
        self._size = prod(shape) * dtype.itemsize
        self._stem = stem
        self._check = check
        self._seal = session, int.from_bytes(identity.encode()[:8], "little", signed=True)
        self._files: dict[int, np.ndarray] = {}
        # By slot, the file with its row: now, and in the manifest. Empty while all are in file 0.
        self._copies = self._flushed_copies = np.zeros(0, np.uint8)
        self._flushed = 0  # the manifest's count
        self._moved: list[np.ndarray] = []  # the slots moved since
        self._unsynced: set[Path] = set()
        self._targets: np.ndarray | None = None  # the files that the prepared rows went to
        self._prepared = 0  # the first of them, if they are new
        self._undo: tuple[np.ndarray, np.ndarray] | None = None  # rows that a failed update wrote over

    @property
    def nbytes(self) -> int:
        return self._copies.nbytes + self._flushed_copies.nbytes

    def _path(self, which: int) -> Path:
        packing = f".{PACKINGS[which // 2]}" * (which // 2 != packed.PLAIN)
        return self._stem.with_name(f"{self._stem.name}{packing}.{('rows', 'spare')[which % 2]}")

    def _file_size(self, which: int, slots: int) -> int:
        return slots * (ROW_HEADER + self._row_sizes[which // 2])

    def _mapped(self, which: int, slots: int) -> np.ndarray:
        """The file is longer if the bank has grown since its manifest was written."""
        path = self._path(which)
        size = self._file_size(which, slots)
        if not path.exists() or path.stat().st_size < size:
            raise ValueError(f"The file {path} is missing or cut off. Put it back from a copy.")
        return map_file(path)[0][:size]

    def grow(self, capacity: int, count: int) -> None:
        if capacity <= self.capacity:
            return
        self._check()
        slots = slots_for(capacity, self._n_envs)
        files = {}
        for which in self._files:
            self._unsynced.add(path := self._path(which))
            if path.stat().st_size < (size := self._file_size(which, slots)):
                os.truncate(path, size)
            files[which] = self._mapped(which, slots)
        copies = {
            name: grown(array, slots, count)
            for name in ("_copies", "_flushed_copies")
            if len(array := getattr(self, name))
        }
        set_together(self, **copies, _files=files, _slots=slots, capacity=capacity)

    def _create(self, which: int) -> None:
        path = self._path(which)
        path.unlink(missing_ok=True)  # a reader may have mapped what an earlier writer left
        with _files.Descriptor() as file:
            file.open(path, os.O_WRONLY | os.O_CREAT)
            os.ftruncate(file.number, self._file_size(which, self._slots))
        if (manifest := path.with_name(MANIFEST)).exists():
            _files.copy_permissions(manifest, path)
        if which and not len(self._copies):
            set_together(
                self, **{name: np.zeros(self._slots, np.uint8) for name in ("_copies", "_flushed_copies")}
            )
        self._files = self._files | {which: self._mapped(which, self._slots)}

    def clear(self) -> None:
        """The files stay, since the manifest counts on them."""

    def delete(self) -> None:
        for which in range(2 * len(PACKINGS)):
            self._path(which).unlink(missing_ok=True)

    def _put(self, numbers: np.ndarray, values: np.ndarray, which: int) -> None:
        """Write through the file, where a full disk is an error. Through a mapping it would be a crash."""
        self._check()
        if which not in self._files:
            self._create(which)
        self._unsynced.add(path := self._path(which))
        rows = _core.pack_field_rows(self._packer, which // 2, values, numbers, *self._seal)
        slots = numbers % self._slots
        starts = [0] if len(slots) == 1 else [0, *(np.flatnonzero(slots[1:] != slots[:-1] + 1) + 1).tolist()]
        with _files.Descriptor() as file:
            file.open(path, os.O_WRONLY)
            for start, stop in zip(starts, [*starts[1:], len(slots)], strict=True):
                file.write_at(slots.item(start) * rows.shape[1], rows[start:stop].reshape(-1).data)

    def _put_each(self, numbers: np.ndarray, values: np.ndarray, targets: np.ndarray) -> None:
        if (targets == targets[0]).all():
            return self._put(numbers, values, targets.item(0))
        for which in np.unique(targets).tolist():
            self._put(numbers[targets == which], values[targets == which], which)

    def _write(self, numbers: np.ndarray, values: np.ndarray) -> np.ndarray | None:
        """Write rows, by rising number, where the manifest has none. Gives each one's file, or None for 0."""
        oldest = max(self._flushed - self.capacity, 0)
        if not len(numbers):
            return None
        values = np.asarray(values, self.dtype)
        which = 2 * self._packer.narrowest(values)
        if numbers[0] >= self._flushed and numbers[-1] < oldest + self._slots:
            self._put(numbers, values, which)
            return np.full(len(numbers), which, np.uint8) if which else None
        is_taken = (numbers - oldest) % self._slots < self._flushed - oldest
        is_taken &= (self._flushed_copies[numbers % self._slots] if len(self._copies) else 0) == which
        targets = is_taken + np.uint8(which)
        self._put_each(numbers, values, targets)
        return targets

    def _repair(self) -> None:
        if self._undo is not None:
            numbers, values = self._undo
            slots = numbers % self._slots
            self._put_each(numbers, values, self._copies[slots] if len(self._copies) else 0 * slots)
            self._undo = None

    def _move(self, numbers: np.ndarray, first: int = 0) -> None:
        """These rows, which were prepared after `first` others, are now current."""
        if len(self._copies):
            slots = numbers % self._slots
            targets = 0 if self._targets is None else self._targets[first : first + len(numbers)]
            if len(moved := slots[self._copies[slots] != targets]):
                self._moved.append(moved)
            self._copies[slots] = targets

    def prepare(self, first: int, values: np.ndarray) -> None:
        self._repair()
        self._prepared = first
        self._targets = self._write(np.arange(first, first + len(values)), values)

    def commit(self, first: int, values: np.ndarray) -> None:
        """Any rows from before those that were prepared are about to be pushed out."""
        if len(self._copies):
            start = max(first, self._prepared)
            self._move(np.arange(start, first + len(values)), start - self._prepared)

    def prepare_update(self, numbers: np.ndarray, values: np.ndarray) -> None:
        """A row that has changed since the last flush is written over, so its old value is kept aside."""
        self._repair()
        at_risk = numbers >= self._flushed
        if len(self._copies):
            slots = numbers % self._slots
            at_risk |= self._copies[slots] != self._flushed_copies[slots]
        if at_risk.any():
            self._undo = numbers[at_risk], self.take(numbers[at_risk], _NONE)
        self._targets = self._write(numbers, values)

    def update(self, numbers: np.ndarray, values: np.ndarray) -> None:
        self._move(numbers)
        self._undo = None

    def sync(self) -> None:
        """Put on the disk all that the next manifest will count on."""
        self._repair()
        for path in list(self._unsynced):
            _files.sync_file(path)
            self._unsynced.remove(path)

    def note_flush(self, count: int) -> None:
        """The manifest now has this many transitions, and today's `copies`."""
        for slots in self._moved:
            self._flushed_copies[slots] = self._copies[slots]
        self._flushed = count
        self._moved = []

    def _read(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The values as bytes, and each row's state unless all are sound."""
        values, states = _core.unpack_field_rows(
            self._packer, self._files, self._copies, numbers, self._slots, *self._seal
        )
        if self._undo is None:
            return values, states
        kept, old = self._undo
        at = np.minimum(kept.searchsorted(numbers), len(kept) - 1)
        here = kept[at] == numbers
        values[here] = _core.as_bytes(old)[at[here]]
        if states is not None:
            states[here] = ROW_SOUND
        return values, states if states is not None and states.any() else None

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        wanted = numbers.ravel()
        values, states = self._read(wanted)
        for _ in range(_REREADS):
            if states is None or (states == ROW_OTHER).any():
                break
            time.sleep(_PAUSE)
            again = np.flatnonzero(states)
            values[again], now = self._read(wanted[again])
            states[again] = ROW_SOUND if now is None else now
            states = None if now is None else states
        if states is not None:
            raise self._fault(wanted, states)
        return np.ndarray(numbers.shape + self.shape, self.dtype, values)

    def _fault(self, numbers: np.ndarray, states: np.ndarray) -> Exception:
        is_other = (states == ROW_OTHER).any()
        number = numbers[states == (ROW_OTHER if is_other else ROW_BROKEN)][0]
        path = self._path(self._copies.item(number % self._slots) if len(self._copies) else 0)
        if is_other:
            return Overwritten(number, path)
        return Damaged(f"The file {path} is damaged at transition {number}. Put it back from a copy.")

    def _blocks(self, count: int, step: int) -> Iterator[tuple[int, np.ndarray]]:
        """The packing and the array of each block of `step` slots in a plain column."""
        written = min(count, self.capacity)
        for start in range(0, written, step):
            slots = np.arange(start, min(start + step, written))
            values = self.take(count - 1 - (count - 1 - slots) % self.capacity, _NONE)
            yield packed.block_of(values)

    def _contents(self, count: int, scratch: Path | None) -> _saved.State:
        written = min(count, self.capacity)
        step = 1 << packed.block_shift(self._size)
        if scratch is None or written * self._size <= _MOST_IN_MEMORY:
            return packed.state(list(self._blocks(count, step)), step, written)
        places = []
        with TemporaryFile(dir=scratch) as file:
            for packing, array in self._blocks(count, step):
                places.append((packing, array.shape, array.dtype, file.tell()))
                file.write(array.data)
            file.flush()
            data = np.memmap(file, np.uint8, "r")
        blocks = [(packing, np.ndarray(shape, dtype, data, at)) for packing, shape, dtype, at in places]
        return packed.state(blocks, step, written)

    def slot_arrays(self) -> list[SlotArray]:
        return [SlotArray(self._copies)] if len(self._copies) else []

    def state(self, count: int) -> Live:
        copies = self._copies[:count] if len(self._copies) else None
        listing = {"slots": self._slots, "copies": copies, "files": sorted(self._files)}
        return Live(listing, partial(self._contents, count))

    def restore(self, state: _saved.State, count: int) -> None:
        slots = _saved.field(state, "slots", int)  # more, if growth was cut short
        _saved.expect(slots == self._slots or count <= self._slots < slots, "a field's file has other slots")
        files = _saved.field(state, "files", list)
        is_known = all(type(which) is int and which // 2 in self._row_sizes for which in files)
        _saved.expect(is_known, "a field has a packing that its type cannot have")
        self._files = {which: self._mapped(which, self._slots) for which in files}
        if state.get("copies") is not None:
            room = self._copies if len(self._copies) else np.zeros(self._slots, np.uint8)
            self._copies = restored(state, "copies", room, count)
            _saved.expect(self._copies.max() < 2 * len(PACKINGS), "a row is in a file that does not exist")
        else:
            self._copies = np.zeros(0, np.uint8)

    def resume(self, count: int) -> None:
        """After `restore`, for a writer."""
        self._flushed_copies = self._copies.copy()
        self._flushed = count

    def fill(self, source: Column, count: int) -> None:
        """Write the rows of another column. No manifest counts on these files yet."""
        for numbers in runs(max(count - self.capacity, 0), count, self._size, self.capacity):
            self._targets = self._write(numbers, source.take(numbers, numbers % self.capacity))
            self._move(numbers)
