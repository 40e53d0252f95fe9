"""Reading the folder of a bank on disk, as it was at one flush."""

from __future__ import annotations

import copy
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from replaybank import _saved
from replaybank.disk import snapshot
from replaybank.disk.field_files import FieldFile, slots_for
from replaybank.disk.flushing import wait_for_flush
from replaybank.disk.history import History
from replaybank.disk.mapping import map_file
from replaybank.disk.state_folder import MANIFEST, Changes, StateFolder
from replaybank.legacy import bare_fields, states
from replaybank.legacy.bare_fields import BareField
from replaybank.storage.columns import Column
from replaybank.storage.observations import ON_DISK_BYTES

T = TypeVar("T")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_mtime_ns, status.st_size


def _signature(manifest: _saved.State) -> tuple[Any, ...]:
    """While this stays the same, one writer is adding to one ring, with the same options."""
    bank = _saved.field(manifest, "bank", dict)
    schema = snapshot.pack(_saved.field(bank, "schema", dict)).checksum
    return *map(manifest.get, ("version", "identity", "session")), *map(bank.get, ("base", "gamma")), schema


class Reader:
    """The `disk` of one ring. It maps files read-only, and a later flush takes another reader."""

    is_writer = False

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.folder = Path(directory).expanduser().resolve()
        wait_for_flush(self.folder)
        self._state_folder = StateFolder(self.folder)
        self._manifest = os.fspath(self.folder / MANIFEST)
        self.identity = secrets.token_hex(16)  # tells this bank from another in the same place
        self.history = History()
        self._version = _saved.VERSION
        self._session = 0
        self._stamp: tuple[int, ...] | None = None
        self._pin: np.ndarray | None = None
        self._bare: dict[int, BareField] = {}
        self._signature: tuple[Any, ...] | None = None
        self._end = 0  # the count of transitions
        # While any of these exists, the ring must stay as it is.
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()

    def column(
        self, position: int, capacity: int, n_envs: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> Column | None:
        """The column for an array of a field, if that is not to be in memory."""
        if np.prod(shape) * dtype.itemsize < ON_DISK_BYTES:
            return None
        stem = self.folder / str(position)
        if self._version <= bare_fields.LAST_VERSION:
            slots = slots_for(capacity, n_envs)
            self._bare[position] = BareField(stem, capacity, slots, shape, dtype, self.is_behind)
            return self._bare[position]
        return FieldFile(
            stem, capacity, n_envs, shape, dtype, self.identity, self._session, self.refuse_changes
        )

    def is_behind(self) -> bool:
        """Whether a writer has flushed since `load`."""
        try:
            return _stamp(os.stat(self._manifest)) != self._stamp
        except FileNotFoundError:
            return False

    def is_outdated(self) -> bool:
        """Whether its owner should move on to a `following` reader."""
        return not self.is_writer and self.is_behind()

    def _pin_manifest(self) -> None:
        """While it is mapped, no later manifest can have its inode, however coarse the clock."""
        try:
            self._pin, status = map_file(self._manifest)
            self._stamp = _stamp(status)
        except (FileNotFoundError, NotADirectoryError):
            self._stamp = None

    def load(
        self, build: Callable[[_saved.State, Any], T], identity: str | None = None
    ) -> tuple[_saved.State, T]:
        """The manifest, and what `build` makes of its ring. With `identity`, any other bank is refused."""
        while True:
            self._pin_manifest()
            try:
                manifest = self._state_folder.manifest()
                state = self._state_folder.read(manifest)
                self._version = _saved.check_version(state)
                self._bare = {}
                _saved.field(state, "kind", str)
                self._note(state)
                self._signature = _signature(manifest) if "session" in state else None
                self._end = _saved.field(_saved.field(state, "bank", dict), "count", int)
                if identity not in (None, self.identity):
                    raise ValueError(
                        "The bank that was opened there has been replaced by another. Open the folder again "
                        "to read the new one."
                    )
                ring = build(states.buffer(state)["bank"], self)
                if self._bare:
                    bare_fields.read_journal(self.folder, self._bare)
                return state, ring
            except (ValueError, FileNotFoundError):
                if not self.is_behind():  # else the writer has just deleted what this manifest named
                    raise

    def load_changes(self) -> tuple[_saved.State, Changes] | None:
        """For a `following` reader: the ring's state, if the loaded ring can be changed into that."""
        while self._signature is not None:
            self._pin_manifest()
            try:
                manifest = self._state_folder.manifest()
                if _signature(manifest) != self._signature:
                    break
                if (end := _saved.field(manifest["bank"], "count", int)) < self._end:
                    break
                state, changes = self._state_folder.read_changes(manifest)
            except (ValueError, FileNotFoundError):
                if self.is_behind():
                    continue
                raise
            self._note(state)
            self._end = end
            return states.buffer(state)["bank"], changes
        return None

    def _note(self, state: _saved.State) -> None:
        self.identity = _saved.field(state, "identity", str)
        self._session = _saved.integer(state, "session", 0, 1 << 62) if "session" in state else 0
        self.history = History.of(state)

    def following(self) -> Reader:
        """A reader for a later flush, which does not map or check again what this one has."""
        reader = copy.copy(self)
        reader._state_folder = self._state_folder.following()
        reader.holders = weakref.WeakSet()
        return reader

    def refuse_changes(self) -> None:
        raise ValueError(
            f"The bank in {self.folder} is read-only here. Open it without readonly=True to change it."
        )

    def create(self, fill: Callable[[], None]) -> None:
        self.refuse_changes()

    def before_growth(self, capacity: int) -> None:
        self.refuse_changes()

    def before_add(self, size: int) -> None:
        self.refuse_changes()

    def write_fields(self, size: int, steps: Sequence[Sequence[Any]]) -> None:
        self.refuse_changes()

    def commit_fields(self, first: int, columns: Sequence[Any]) -> None:
        self.refuse_changes()

    def new_files(self) -> AbstractContextManager[None]:
        self.refuse_changes()
        return nullcontext()

    def before_update(self, numbers: np.ndarray, changes: Sequence[tuple[Column, np.ndarray]]) -> None:
        self.refuse_changes()

    def note_change(self) -> None:
        self.refuse_changes()

    def note_option(self) -> None:
        """An option of the ring has been set, as it may be on a bank that is only read."""

    def touch(self, arrays: Sequence[Any], numbers: np.ndarray) -> None:
        self.refuse_changes()

    def drop(self, describe: Callable[[], Any] | None = None) -> None:
        """The owner's `__del__` calls this, perhaps after Python has emptied our modules."""
