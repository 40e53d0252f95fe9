"""Keeping a ring in a folder, and reading it from there.

Closed segments are written as they close. Everything else is written by `flush`, which ends by replacing the
manifest: what the manifest names is the bank, for a reader and after a crash.
"""

from __future__ import annotations

import atexit
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from replaybank import _files, _saved
from replaybank.bank import folder as folders
from replaybank.bank.columns import Column
from replaybank.bank.copying import MOST_AT_ONCE
from replaybank.bank.field_files import FileColumn, Journal
from replaybank.bank.ring import Changes, Ring, Step
from replaybank.bank.schema import Schema
from replaybank.bank.tree import Leaf
from replaybank.bank.versions import check_version
from replaybank.storage.frames import FrameStore
from replaybank.storage.piece import Piece
from replaybank.storage.segment import Segment
from replaybank.storage.shelf import MANIFEST, Shelf
from replaybank.storage.stores import ON_DISK_BYTES

_FLUSH_SECONDS = 5
_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


def _slack(schema: Schema) -> int:
    """The most transitions that are added between two flushes."""
    return max(schema.capacity // 16, schema.n_envs, MOST_AT_ONCE)


class Disk:
    """What a ring's writer and its readers share. It is the ring's `keeper`."""

    def __init__(self, directory: str | os.PathLike[str], mode: str) -> None:
        self.folder = Path(directory).resolve()
        self._shelf, self._journal, self._mode = Shelf(self.folder), Journal(self.folder), mode
        self.identity = secrets.token_hex(16)  # tells a bank's own checkpoints from another's

    def column(self, schema: Schema, position: int, leaf: Leaf) -> Column | None:
        if np.prod(leaf.shape) * leaf.dtype.itemsize < ON_DISK_BYTES:
            return None
        path, slots = self.folder / f"{position}.field", schema.capacity + _slack(schema)
        return FileColumn(path, schema.capacity, slots, leaf.shape, leaf.dtype, self._mode)

    def _load(self) -> tuple[_saved.State, Ring]:
        state = self._shelf.read()
        check_version(state)
        _saved.field(state, "kind", str)
        self.identity = _saved.field(state, "identity", str)
        ring = Ring.from_state(_saved.field(state, "bank", dict), self)
        self._journal.finish(ring.columns)
        return state, ring

    def refuse_changes(self) -> None:
        raise ValueError(
            f"The bank in {self.folder} is read-only here. Open it without readonly=True to change it."
        )

    def before_add(self, ring: Ring, step: Step) -> None:
        self.refuse_changes()

    @contextmanager
    def updating(self, ring: Ring, numbers: np.ndarray, changes: Changes) -> Iterator[None]:
        self.refuse_changes()
        in_files = {ring.columns.index(c): values for c, values in changes if isinstance(c, FileColumn)}
        if in_files:
            self._journal.begin(numbers, in_files)
        try:
            yield
        finally:
            self._journal.end()

    def close(self, describe: Callable[[], Any] | None = None) -> None:
        pass


class Reader(Disk):
    """Follows the manifest. Its mappings are private, so nothing that it does reaches the files."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__(directory, "c")
        self._stamp: tuple[int, ...] | None = None

    def _manifest_stamp(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self.folder / MANIFEST)
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def is_behind(self) -> bool:
        """Whether the writer has flushed since `load`."""
        return self._manifest_stamp() not in (self._stamp, None)

    def load(self, previous: Ring | None = None) -> tuple[_saved.State, Ring]:
        while True:
            stamp = self._manifest_stamp()
            try:
                state, ring = self._load()
                break
            except ValueError:  # perhaps only because the writer has just deleted what this manifest named
                if self._manifest_stamp() == stamp:
                    raise
        if previous is not None:
            ring.rng = previous.rng
            ring.set_threads(previous.asked_threads)
            for new, old in zip(ring.stores.each, previous.stores.each, strict=False):
                if isinstance(new, FrameStore) and isinstance(old, FrameStore):
                    checked = {each.piece: each for each in old.segments if isinstance(each, Segment)}
                    new.segments = tuple(checked.get(each.piece, each) for each in new.segments)
        self._stamp = stamp
        return state, ring


def _close_writers() -> None:
    for writer in list(_writers):
        writer.close()


@cache
def _watch_exit() -> None:
    atexit.register(_close_writers)


class Writer(Disk):
    """It flushes every few seconds while steps are added, when its owner is dropped, and at exit."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__(directory, "w+")
        self._claim: folders.Claim | None = None
        self._describe: Callable[[], Callable[[], _saved.State] | None] = lambda: None
        self._ring: Callable[[], Ring | None] = lambda: None
        self._flushed, self._flushed_at = 0, time.monotonic()

    def claim(self, new: bool) -> None:
        if new:
            folders.refuse_unless_new(self.folder)
        self._claim = claim = folders.Claim(self.folder)
        if new and (self.folder / MANIFEST).exists():  # another process was quicker
            claim.release()
            folders.refuse_unless_new(self.folder)
        _watch_exit()
        _writers.add(self)

    def load(self, checkpoint: Reader | None = None) -> tuple[_saved.State, Ring]:
        """Open the bank in the folder for writing, rolled back to a `checkpoint` if one is given."""
        exists = (self.folder / MANIFEST).exists()
        if not exists and checkpoint is None:
            self._shelf.read()  # raises its error before a lock file is made in the folder
        self.claim(new=not exists)
        try:
            self._mode = "r+"
            if checkpoint is not None:
                state, _ = checkpoint.load()
                if exists and self._shelf.manifest().get("identity") != checkpoint.identity:
                    raise ValueError(f"{self.folder} holds another bank. Delete it, or give another folder.")
                self._shelf.write(state)
            state, ring = self._load()
            self._journal.end()
        except BaseException:
            self.release()
            raise
        self._flushed = ring.base + ring.count
        return state, ring

    def keep(self, ring: Ring, describe: Callable[[], _saved.State]) -> None:
        """`describe` is a method of the ring's owner, and gives the state to write."""
        for store in ring.stores.each:
            if isinstance(store, FrameStore):
                store.shelve = self._shelve
            elif store.geometry.obs_bytes >= ON_DISK_BYTES:
                raise ValueError("Only compressed observations of up to 64 MB can be kept in a directory.")
        self._ring, self._describe = weakref.ref(ring), weakref.WeakMethod(describe)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno or 0,
                f"Could not write to {self.folder}: {error.strerror or error}. This call changed nothing, "
                "and what the bank held is safe. If the disk is full, free some space and call it again.",
            ) from error

    def _shelve(self, piece: Piece) -> Piece:
        with self._writing():
            return self._shelf.shelve(piece)

    def refuse_changes(self) -> None:
        if self._claim is None:
            self.claim(new=True)
            self._flushed_at = -np.inf
        elif not self._claim.is_held:
            raise ValueError(
                f"The bank in {self.folder} was closed, or belongs to the process that this one was forked "
                "from. Open it again to change it."
            )

    def before_add(self, ring: Ring, step: Step) -> None:
        self.refuse_changes()
        unflushed = ring.base + ring.count + len(step.envs) - self._flushed
        if unflushed > _slack(ring.schema) or time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()
        if ring.fields:
            with self._writing():
                for column, values in zip(ring.columns, step.columns, strict=True):
                    if isinstance(column, FileColumn):
                        column.prepare(ring.count, values)

    def flush(self, describe: Callable[[], _saved.State] | None = None) -> None:
        self.refuse_changes()
        ring, describe = self._ring(), describe or self._describe()
        if ring is None or describe is None:
            return
        with ring.lock, self._writing():
            state: _saved.State = describe() | {"identity": self.identity}
            for position, column in enumerate(ring.columns):
                if isinstance(column, FileColumn):
                    _files.sync_file(column.path)
                    del state["bank"]["columns"][position]["values"]
            self._journal.sync()
            self._shelf.write(state)
            self._flushed, self._flushed_at = ring.base + ring.count, time.monotonic()

    def release(self) -> None:
        if self._claim is not None:
            self._claim.release()

    def close(self, describe: Callable[[], Any] | None = None) -> None:
        """If the flush fails, the bank stays open."""
        if self._claim is not None and self._claim.is_held:
            self.flush(describe)
            self.release()
