"""The mirror of a store of plain arrays."""

import numpy as np
import torch as th

from replaybank.storage.device.transfer import upload
from replaybank.storage.layout import as_bytes
from replaybank.storage.plain import PlainStore

_GROUP_BYTES = 16 << 20  # bounds the pinned memory that one transfer takes


class PlainMirror:
    """The same ring, as bytes. It must be replaced when the store is cleared."""

    def __init__(self, store: PlainStore, device: th.device) -> None:
        geometry = store.geometry
        self._store, self._count = store, 0
        shape = geometry.capacity, geometry.sides, geometry.obs_bytes
        self._slots = th.zeros(shape, dtype=th.uint8, device=device)
        self.nbytes = self._slots.nbytes

    def _catch_up(self, count: int) -> None:
        capacity, _, size = self._slots.shape
        number = max(self._count, count - capacity)
        while number < count:
            slot = number % capacity
            end = min(slot + count - number, slot + max(_GROUP_BYTES // max(size, 1), 1), capacity)
            group = np.stack([as_bytes(side[slot:end]) for side in self._store.arrays], axis=1)
            self._slots[slot:end] = upload(group, self._slots.device)
            number += end - slot
        self._count = count

    def read(self, places: np.ndarray, count: int) -> th.Tensor:
        """The bytes of the observations at `places`, which are (items, sides), as (sides, items, bytes)."""
        capacity, sides, size = self._slots.shape
        self._catch_up(count)
        # A place is nowhere only while the ring has not filled, and until then its last slot holds zeros.
        numbers = np.where(
            places < 0, (capacity - 1) * sides, (places >> 1) % capacity * sides + (places & 1)
        )
        found = self._slots.view(capacity * sides, size).index_select(
            0, upload(numbers.T.ravel(), self._slots.device)
        )
        return found.view(*places.T.shape, size)
