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
        ring = store.ring
        self._store, self._count = store, 0
        shape = ring.sides, ring.rows, ring.n_envs * ring.obs_bytes
        self._rows = th.zeros(shape, dtype=th.uint8, device=device)
        self.nbytes = self._rows.nbytes

    def _catch_up(self) -> None:
        (_, rows, row_bytes), count = self._rows.shape, self._store.count
        row = max(self._count, count - rows)
        while row < count:
            slot = row % rows
            end = min(slot + count - row, slot + max(_GROUP_BYTES // row_bytes, 1), rows)
            group = np.stack([as_bytes(side[slot:end]) for side in self._store.arrays])
            self._rows[:, slot:end] = upload(group, self._rows.device)
            row += end - slot
        self._count = count

    def read(self, slots: list[np.ndarray], envs: np.ndarray) -> th.Tensor:
        """The observations in each array of slots, which the caller has checked: (sides, items, bytes)."""
        ring, sides = self._store.ring, len(slots)
        self._catch_up()
        numbers = (np.arange(sides)[:, None] * ring.rows + np.array(slots) % ring.rows) * ring.n_envs + envs
        found = self._rows.view(-1, ring.obs_bytes).index_select(
            0, upload(numbers.ravel(), self._rows.device)
        )
        return found.view(sides, len(envs), ring.obs_bytes)
