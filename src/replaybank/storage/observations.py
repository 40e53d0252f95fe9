"""The ring of observations under every buffer: a store for each array, a count, and the locks."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank import _core, _saved
from replaybank.schema.tree import Tree
from replaybank.storage.base import NOWHERE, Geometry, Order, Pending, Store
from replaybank.storage.frames import FrameStore, rows_at_once
from replaybank.storage.locks import new_lock
from replaybank.storage.plain import OneArrayStore, PlainStore

# Below these sizes the time per call outweighs the bytes saved. Vectors seldom hold anything to share.
_MIN_IMAGE_BYTES = 512
_MIN_VECTOR_BYTES = 4096
# Smaller images are compressed too, in a store large enough to pay for its segments' own memory.
_MIN_SMALL_IMAGE_BYTES = 64
_MIN_PLAIN_BYTES = 512 << 10
MAX_BYTES = 64 << 20  # of a compressed observation: keeps offsets within a lane in 32 bits
ON_DISK_BYTES = 256  # a bank on disk keeps any array in files whose entries are this large


def gains(geometry: Geometry, on_disk: bool) -> bool:
    """Whether such observations are worth compressing."""
    if len(geometry.shape) > 1:
        smallest = _MIN_SMALL_IMAGE_BYTES if geometry.plain_bytes >= _MIN_PLAIN_BYTES else _MIN_IMAGE_BYTES
    else:
        smallest = _MIN_VECTOR_BYTES
    return (min(smallest, ON_DISK_BYTES) if on_disk else smallest) <= geometry.obs_bytes <= MAX_BYTES


def is_too_plain_for_disk(store: Store) -> bool:
    """Whether it holds, uncompressed, observations that a directory keeps only in segments."""
    return isinstance(store, PlainStore) and store.geometry.obs_bytes >= ON_DISK_BYTES


class ObservationRing:
    """Transitions are numbered from 0, and the newest `capacity` of the `count` so far are held.

    Hold `lock` to read. Hold `writing` to add: encoding needs only that, and takes `lock` just to commit.
    Whoever needs both takes `writing` first. `_commit` is the one commit of every bank, recorder and buffer.
    A subclass keeps the rest of a transition, in `_record`.

    :param compression: "auto", "none", or "zstd" followed by a level
    :param one_array: keep uncompressed observations as SB3's `optimize_memory_usage` does
    :param lock: to serve as both, for an owner that guards other things with it too
    :param slots: the size of plain arrays, if they are to begin smaller than the capacity and grow
    """

    __slots__ = "__dict__", "__weakref__", "count", "lock", "stores", "writing"  # which the core reads
    observation: Tree  # A subclass sets these two if it is read through an `ObservationView`.
    threads: int

    def __init__(
        self,
        geometries: Sequence[Geometry],
        compression: str = "auto",
        one_array: bool = False,
        on_disk: bool = False,
        lock: "threading.RLock | None" = None,
        slots: int | None = None,
    ) -> None:
        self._geometries = geometries
        self._slots = slots
        # A flush finds what has changed by slot, and the rows that links lead to have none.
        self._may_link = compression != "none" and not on_disk
        self._level = int(compression.removeprefix("zstd")) if compression.startswith("zstd") else None
        self.one_array = one_array
        self.count = 0
        self.writing = lock or new_lock(outer=True)
        self.lock = lock or new_lock()
        self.stores = [self._new(each, compression != "none" and gains(each, on_disk)) for each in geometries]

    def _new(self, geometry: Geometry, compressed: bool) -> Store:
        if compressed:
            return FrameStore(geometry, self._level)
        geometry = replace(geometry, capacity=self._slots or geometry.capacity)
        return OneArrayStore(geometry) if self.one_array else PlainStore(geometry, self._may_link)

    # Adds a transition for each of some environments, or none, even if an interrupt arrives. Hold `writing`.
    _append = _core.append_steps
    # The same for transitions that continue no environment's. Some `skipped` before them only count.
    _append_recorded = _core.append_recorded
    # Their second stage: `_record`, each store's `commit`, and the new count. Hold `lock` too.
    _commit = _core.commit_stores

    def _record(self, first: int, follows: np.ndarray, rest: Any) -> None:
        """Store the `rest` of the transitions from `first` on. It must be safe to repeat.

        If it fails, it must do so before it changes anything.
        """

    def places_of(self, numbers: np.ndarray) -> np.ndarray:
        """Those of both observations of each transition. A negative number is an unwritten slot."""
        return np.maximum(2 * numbers[:, None] + np.arange(2), NOWHERE)

    def fetch(self, places: np.ndarray, order: Order = False) -> list[Pending]:
        """`Store.fetch`, for each store."""
        return [store.fetch(places, order) for store in self.stores]

    def clear(self) -> None:
        with self.writing, self.lock:
            self.count = 0
            for store in self.stores:
                store.clear()

    def seal(self) -> None:
        with self.writing:
            for store in self.stores:
                store.seal()

    def compress_for_disk(self) -> bool:
        """Compress what is plain in memory but not in a directory, and tell whether there was any.

        The environments must have stepped together.
        """
        with self.writing, self.lock:
            plain = [number for number, store in enumerate(self.stores) if is_too_plain_for_disk(store)]
            for number in plain:
                self.stores[number] = self._compressed(self.stores[number], self._geometries[number])
        return bool(plain)

    def _compressed(self, plain: Store, geometry: Geometry) -> Store:
        store = self._new(geometry, compressed=True)
        n_envs = geometry.n_envs
        at_once = max(rows_at_once(geometry.obs_bytes) // n_envs, 1) * n_envs
        newest = np.full(n_envs, NOWHERE)
        for first in range(max(self.count - geometry.capacity, 0), self.count, at_once):
            numbers = np.arange(first, min(first + at_once, self.count))
            sides = plain.fetch(2 * numbers[:, None] + np.arange(2))(1)
            store.prepare(first, numbers % n_envs, sides, newest)
            store.commit(first, sides)
            newest = numbers[-n_envs:]
        return store

    def memory(self) -> Counter[str]:
        """The bytes held, by part."""
        with self.lock:
            return sum((store.memory() for store in self.stores), Counter())

    @property
    def plain_bytes(self) -> int:
        return sum(store.geometry.plain_bytes for store in self.stores)

    def store_states(self, count: int) -> list[_saved.State]:
        """Hold both locks until their arrays have been used."""
        return [store.state(count) for store in self.stores]

    def restore_stores(self, states: list[_saved.State], oldest: int, count: int) -> None:
        """Each store becomes the kind that was saved, whichever would be chosen today."""
        _saved.expect(len(states) == len(self.stores), "the observations do not match their space")
        for number, (store, state) in enumerate(zip(self.stores, states, strict=True)):
            compressed = isinstance(state, dict) and "segments" in state
            geometry = self._geometries[number]
            fits = geometry.shape and 0 < geometry.obs_bytes <= MAX_BYTES
            _saved.expect(fits or not compressed, "it has compressed observations that cannot be")
            if compressed != isinstance(store, FrameStore):
                self.stores[number] = self._new(geometry, compressed)
            self.stores[number].restore(state, oldest, count)
        self.count = count
