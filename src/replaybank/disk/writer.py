"""Keeping a ring in a folder.

Closed segments are written as they close. Everything else is written by `flush`, which ends by replacing the
manifest: what the manifest names is the bank, for a reader and after a crash.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from replaybank import _files, _saved
from replaybank.disk import folder as folders
from replaybank.disk.field_files import FieldFile, slack
from replaybank.disk.flushing import Timer
from replaybank.disk.reader import Reader
from replaybank.disk.state_folder import MANIFEST, StateFolder
from replaybank.legacy import bare_fields
from replaybank.schema.schema import Schema
from replaybank.storage.base import Store
from replaybank.storage.circular import SlotArray
from replaybank.storage.columns import Column
from replaybank.storage.frames import FrameStore
from replaybank.storage.observations import is_too_plain_for_disk
from replaybank.storage.piece import Piece


class Kept(Protocol):
    """What a writer needs of its ring."""

    writing: threading.RLock
    lock: threading.RLock
    schema: Schema
    count: int
    base: int
    stores: list[Store]
    columns: list[Column]

    @property
    def oldest(self) -> int: ...

    def slot_arrays(self) -> list[SlotArray]: ...


Ring = TypeVar("Ring", bound=Kept)


def _nothing() -> None:
    return None


class Writer(Reader):
    """It flushes a few seconds after each change, when its owner is dropped, and at exit."""

    is_writer = True

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__(directory)
        self._state_folder = StateFolder(self.folder, check=self.refuse_changes)
        self._session = time.time_ns()
        self.history = self.history.continued(0, self._session)
        self._lock: folders.WriterLock | None = None
        self._describe: Callable[[], Callable[[], _saved.State] | None] = _nothing
        self._ring: Kept | None = None  # until it is closed
        self._timer: Timer | None = None  # while it has the folder
        self._fields: dict[int, FieldFile] = {}
        self._flushed = 0
        self._slack = 0
        self._is_new = False  # the folder held no bank when it was claimed
        self._is_filling = False
        self._is_unsure = True  # of which manifest the folder has, and so of which rows are free

    def _take(self, new: bool) -> None:
        if new:
            folders.refuse_unless_new(self.folder)
        lock = self._lock = folders.WriterLock(self.folder)
        try:
            lock.take()
            if new:  # another process may have been quicker
                folders.refuse_unless_new(self.folder)
                self._is_new = True
                folders.remove_files(self.folder)
            self._timer = Timer(self)
        except BaseException:
            self._lock = None
            lock.undo(self._is_new)
            raise

    def create(self, fill: Callable[[], None]) -> None:
        """Claim a new folder, and `fill` the ring. The folder holds no bank until all of that has worked."""
        try:
            self._is_filling = True
            with self._writing():
                self.refuse_changes()
            fill()
            self.flush()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """After a failure: stop without flushing, and leave the folder as it was found."""
        if self._lock is not None:
            self._lock.undo(self._is_new)
        self._let_go()

    def _let_go(self) -> None:
        if self._timer is not None:
            self._timer.stop()
        self._timer = None
        self._ring = None

    def open(
        self, build: Callable[[_saved.State, Any], Ring], checkpoint: Reader | None = None
    ) -> tuple[_saved.State, Ring]:
        """Open the bank in the folder, rolled back to a `checkpoint` if one is given. Or else `abandon`."""
        exists = (self.folder / MANIFEST).exists()
        if checkpoint is None:  # before a lock file is made in the folder
            folders.refuse_checkpoint(self.folder, self._state_folder.manifest())
        self._take(new=not exists)
        if checkpoint is not None:
            state, _ = checkpoint.load(build)
            if exists and self._state_folder.manifest().get("identity") != checkpoint.identity:
                raise ValueError(f"{self.folder} holds another bank. Delete it, or give another folder.")
            self._state_folder.write(state | {"session": self._session})
        state, ring = self.load(build)
        self.history = self.history.continued(ring.base + ring.count, self._session)
        _files.remove_leftovers(self.folder)  # of a writer that was killed
        for each in self._fields.values():
            each.resume(ring.count)
        self._state_folder.settle(ring.slot_arrays(), ring.count)
        self._flushed = ring.base + ring.count
        self._is_unsure = self._version != _saved.VERSION
        self._version = _saved.VERSION
        for position, bare in self._bare.items():  # the old files are the bank until the first flush
            field = self.column(position, ring.schema.capacity, ring.schema.n_envs, bare.shape, bare.dtype)
            assert isinstance(field, FieldFile)
            with self._writing():
                field.fill(bare, ring.count)
            ring.columns[position] = field
        self._bare = {}
        return state, ring

    def _note(self, state: _saved.State) -> None:
        super()._note(state)
        self._session = max(time.time_ns(), self._session + 1)

    def column(
        self, position: int, capacity: int, n_envs: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> Column | None:
        if isinstance(column := super().column(position, capacity, n_envs, shape, dtype), FieldFile):
            self._fields[position] = column
        return column

    def keep(self, ring: Kept, describe: Callable[[], _saved.State]) -> None:
        """`describe` is a method of the ring's owner, and gives the state to write."""
        for store in ring.stores:
            if isinstance(store, FrameStore):
                store.write_piece = self._shelve
            elif is_too_plain_for_disk(store):
                raise ValueError("Only compressed observations of up to 64 MiB can be kept in a directory.")
        self._slack = slack(
            ring.schema.held if ring.schema.grows else ring.schema.capacity, ring.schema.n_envs
        )
        self._ring = ring
        self._describe = weakref.WeakMethod(describe)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if hasattr(error, "bank_folder"):  # It is from an inner block.
                raise
            failure = OSError(  # which gives the subclass for the number
                error.errno or 0,
                f"Could not write to {self.folder}: {error.strerror or error}. This call changed nothing. "
                "If the disk is full, free some space and call it again.",
            )
            vars(failure)["bank_folder"] = self.folder
            raise failure from error

    def _shelve(self, piece: Piece) -> Piece:
        with self._writing():
            return self._state_folder.write_piece(piece)

    def refuse_changes(self, quickly: bool = False) -> None:
        if self._lock is None and self._ring is not None:
            self._take(new=True)
        elif self._lock is None or not self._lock.is_held:
            raise ValueError(
                f"The bank in {self.folder} was closed, or belongs to the process that this one was forked "
                "from. Open it again to change it."
            )
        elif self._lock.is_deleted() if quickly else self._lock.is_lost():
            raise ValueError(
                f"The folder {self.folder} has been deleted, moved or replaced since this bank was opened, "
                "so nothing more is written there. To keep what the bank holds, call save(path) or copy()."
            )

    def before_growth(self, capacity: int) -> None:
        """The ring is about to get this many slots. Hold both of its locks."""
        self.refuse_changes()
        assert self._ring is not None
        with self._writing():
            for field in self._fields.values():
                field.grow(capacity, self._ring.count)

    def before_add(self, size: int) -> None:
        """At most `size` transitions are about to be added."""
        self.refuse_changes(quickly=True)
        ring = self._ring
        assert ring is not None and self._timer is not None
        if not self._is_filling:
            has_room = ring.base + ring.count + size - self._flushed <= self._slack
            if not has_room or self._is_unsure or time.monotonic() >= self._timer.due:
                self.flush()
            self._timer.note_change()

    def write_fields(self, size: int, steps: Sequence[Sequence[Any]]) -> None:
        """`size` transitions are about to be added. The `steps` have the newest of them, for each column."""
        if self._fields and size:
            ring = self._ring
            assert ring is not None
            with ring.lock, self._writing():
                for position, field in self._fields.items():
                    values = (
                        np.concatenate([x[position] for x in steps]) if len(steps) > 1 else steps[0][position]
                    )
                    values = values[-field.capacity :]
                    field.prepare(ring.count + size - len(values), values)

    def commit_fields(self, first: int, columns: Sequence[Any]) -> None:
        """The transitions from `first` on, whose fields were written, are now held. It is safe to repeat."""
        for position, field in self._fields.items():
            field.commit(first, columns[position])

    @contextmanager
    def new_files(self) -> Iterator[None]:
        """For making a new field's columns. If that fails, their files are deleted. Hold both locks."""
        self.refuse_changes()
        known = set(self._fields)
        try:
            with self._writing():
                yield
            self.note_change()
        except BaseException:
            for position in self._fields.keys() - known:
                self._fields.pop(position).delete()
            raise

    def before_update(self, numbers: np.ndarray, changes: Sequence[tuple[Column, np.ndarray]]) -> None:
        """Hold both of the ring's locks."""
        self.refuse_changes()
        if self._is_unsure and self._fields:
            self.flush()
        self.flush_if_due(time.monotonic())
        with self._writing():
            for column, values in changes:
                column.prepare_update(numbers, values)
        self.touch([each.array for column, _ in changes for each in column.slot_arrays()], numbers)

    def note_change(self) -> None:
        """The ring is about to change. Hold one of its locks."""
        self.refuse_changes(quickly=True)
        if self._timer is not None and not self._is_filling:
            self._timer.note_change()

    def note_option(self) -> None:
        ring = self._ring
        if ring is not None and self._lock is not None and self._lock.is_held and not self._is_filling:
            with ring.lock:
                if self._timer is not None:
                    self._timer.note_change()

    def touch(self, arrays: Sequence[Any], numbers: np.ndarray) -> None:
        """These transitions' entries in these arrays are about to change."""
        self.note_change()
        for array in arrays:
            self._state_folder.touch(array, numbers)

    def provenance(self, ring: Kept) -> _saved.State:
        """What a manifest of the ring says of its bank, here or in a checkpoint."""
        return {"identity": self.identity, "history": self.history.state(ring.base + ring.oldest)}

    def flush(self, describe: Callable[[], _saved.State] | None = None, last: bool = False) -> None:
        """The `last` flush writes the open segment whole, in place of its increments."""
        if (ring := self._ring) is None:
            return self.refuse_changes()
        with ring.writing:
            self.refuse_changes()
            if (describe := describe or self._describe()) is None:  # its owner's `__del__` is about to
                return
            for store in ring.stores:
                if isinstance(store, FrameStore):
                    store.seal() if last else store.write_newest(ring.count)
            with ring.lock, self._writing():
                was_unsure = self._is_unsure
                self._is_unsure = True
                for field in self._fields.values():
                    field.sync()
                state = describe() | self.provenance(ring) | {"session": self._session}
                self._state_folder.write(state, ring.slot_arrays(), ring.count)
                for field in self._fields.values():
                    field.note_flush(ring.count)
                if was_unsure:
                    folders.remove_files(self.folder, bare_fields.NAMES)
                self._flushed = ring.base + ring.count
                self._is_filling = self._is_unsure = False
                assert self._timer is not None
                self._timer.note_flush()

    def flush_if_due(self, now: float) -> None:
        ring = self._ring
        timer = self._timer
        if ring is None or timer is None or now < timer.due:
            return
        with ring.writing:
            if now >= timer.due and self._lock is not None:  # unless another thread has flushed or closed it
                if self._lock.is_deleted():
                    timer.note_flush()
                else:
                    self.flush()

    def close(self, describe: Callable[[], Any] | None = None) -> None:
        """If the flush fails, the bank stays open."""
        if (ring := self._ring) is None:
            return
        with ring.writing, ring.lock:
            if self._lock is not None and self._lock.is_held:
                self.flush(describe, last=True)
                self._lock.release()
                self._let_go()

    def drop(self, describe: Callable[[], Any] | None = None) -> None:
        try:
            if self._lock is not None and self._lock.is_held:
                if self._is_filling or self._lock.is_lost():
                    self.abandon()
                else:
                    self.close(describe)
        finally:
            if self._lock is not None:
                self._lock.release()
            self._let_go()
