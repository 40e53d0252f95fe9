"""Bringing the ring of a reader up to its writer's last flush.

As a rule the ring is changed in place, under its locks, as a writer's is by `add`. That takes work in
proportion to what was flushed. It is left as it is, and a new ring is read, while something holds it back,
and when the folder has another writer, has grown or has gone back in time.
"""

import copy
from collections.abc import Sequence

import numpy as np

from replaybank import _saved
from replaybank.bank.loading import naming
from replaybank.bank.ring import Ring
from replaybank.disk.state_folder import Changes
from replaybank.storage.base import Store
from replaybank.storage.frames import FrameStore


def hold_back(ring: Ring, holder: object) -> None:
    """For as long as `holder` exists, a reader's ring stays at its flush."""
    if ring.disk is not None and not ring.disk.is_writer:
        with ring.lock:
            ring.disk.holders.add(holder)


def latest(ring: Ring) -> Ring:
    """What a reader's ring has become at the writer's last flush."""
    assert ring.disk is not None
    with naming(ring.disk.folder):
        return ring if _advance(ring) else _read_anew(ring)


def _read_anew(old: Ring) -> Ring:
    assert old.disk is not None
    _, ring = old.disk.following().load(Ring.from_state, old.disk.identity)
    ring.take_settings(old)
    _reuse_segments(ring.stores, old.stores)
    return ring


def _reuse_segments(stores: Sequence[Store], earlier: Sequence[Store]) -> None:
    for store, old in zip(stores, earlier, strict=True):
        if isinstance(store, FrameStore) and isinstance(old, FrameStore):
            store.reuse_segments(old)


def _advance(ring: Ring) -> bool:
    """Change it in place, or give False."""
    with ring.writing:
        disk = ring.disk
        assert disk is not None
        if not disk.is_behind():  # another thread was quicker
            return True
        later = disk.following()
        if disk.holders or (found := later.load_changes()) is None:
            return False
        with ring.lock:
            if disk.holders:
                return False
            disk.holders.add(ring)  # If this stops half way, the next read takes a new ring.
            try:
                _apply(ring, *found)
            except BaseException:
                ring.count = 0  # so that no kernel reads what has not been checked
                raise
            ring.disk = later
    return True


def _apply(ring: Ring, state: _saved.State, changes: Changes) -> None:
    earlier = list(map(copy.copy, ring.stores))
    first = ring.count
    changes.apply()
    ring.restore(state)
    _reuse_segments(ring.stores, earlier)
    ring.index.edits += 1
    if len(ring.index.back_links):
        _extend_back_links(ring, first, changes.slots(ring.index.links))
    if ring.priorities is not None:
        saved = _saved.field(state, "priorities", dict)
        ring.priorities.follow(saved, ring.count, changes.slots(_saved.field(saved, "given", np.ndarray)))


def _extend_back_links(ring: Ring, first: int, changed: np.ndarray | None) -> None:
    """The transitions from `first` on are new, and the links in the slots `changed` may be."""
    index = ring.index
    capacity = ring.schema.capacity
    if changed is None:
        index.back_links = index.back_links[:0]  # They are made again when they are needed.
        return
    new = np.arange(max(first, ring.oldest), ring.count) % capacity
    numbers = ring.count - 1 - (ring.count - 1 - np.concatenate([changed, new])) % capacity
    steps = index.links[numbers % capacity]
    linked = (steps > 0) & (numbers + steps < ring.count)
    index.back_links[new] = 0
    index.back_links[(numbers + steps)[linked] % capacity] = steps[linked]
