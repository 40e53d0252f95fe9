"""Which store suits which observations."""

from dataclasses import replace

import numpy as np

from replaybank.storage.base import Ring, Store
from replaybank.storage.frames import FrameStore
from replaybank.storage.plain import PlainStore
from replaybank.storage.shared_next import SharedNextStore
from replaybank.storage.view import ObservationView

# Below these sizes the time per call outweighs the bytes saved. Vectors seldom hold anything to share.
_MIN_IMAGE_BYTES, _MIN_VECTOR_BYTES = 512, 4096
_MAX_BYTES = 64 << 20  # keeps offsets within a lane in 32 bits


def make_store(
    ring: Ring, *, compress: bool = True, zstd_level: int | None = None, shared_next: bool = False
) -> Store:
    smallest = _MIN_IMAGE_BYTES if len(ring.shape) > 1 else _MIN_VECTOR_BYTES
    if not (compress and smallest <= ring.obs_bytes <= _MAX_BYTES):
        return PlainStore(ring, shared_next)
    if shared_next:
        return SharedNextStore(FrameStore(replace(ring, sides=1), zstd_level))
    return FrameStore(ring, zstd_level)


def as_array(store: Store, side: int, writable: bool = True) -> np.ndarray | ObservationView:
    """One side of a store as SB3's array: the array itself where there is one."""
    if isinstance(store, PlainStore) and side < len(store.arrays):
        array = store.arrays[side]
        return array if writable else np.broadcast_to(array, array.shape)  # a read-only view
    return ObservationView(store, side)
