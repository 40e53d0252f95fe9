"""The stores of one observation space, one for each array in it, and which kind suits which array."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from replaybank import _saved
from replaybank.storage.base import Geometry, Pending, Store
from replaybank.storage.frames import FrameStore
from replaybank.storage.plain import OneArrayStore, PlainStore

# Below these sizes the time per call outweighs the bytes saved. Vectors seldom hold anything to share.
_MIN_IMAGE_BYTES, _MIN_VECTOR_BYTES = 512, 4096
# Smaller images are compressed too, in a store large enough to pay for its segments' own memory.
_MIN_SMALL_IMAGE_BYTES, _MIN_PLAIN_BYTES = 64, 512 << 10
MAX_BYTES = 64 << 20  # of a compressed observation: keeps offsets within a lane in 32 bits
ON_DISK_BYTES = 256  # a bank on disk keeps any array in files whose entries are this large


def _gains(geometry: Geometry, on_disk: bool) -> bool:
    if len(geometry.shape) > 1:
        smallest = _MIN_SMALL_IMAGE_BYTES if geometry.plain_bytes >= _MIN_PLAIN_BYTES else _MIN_IMAGE_BYTES
    else:
        smallest = _MIN_VECTOR_BYTES
    return (min(smallest, ON_DISK_BYTES) if on_disk else smallest) <= geometry.obs_bytes <= MAX_BYTES


class Stores:
    """Takes and gives a list of arrays, one for each store. `Store` describes the methods.

    :param compression: "auto", "none", or "zstd" followed by a level
    :param one_array: keep uncompressed observations as SB3's `optimize_memory_usage` does
    """

    def __init__(
        self,
        geometries: Sequence[Geometry],
        compression: str = "auto",
        one_array: bool = False,
        on_disk: bool = False,
    ) -> None:
        self._level = int(compression.removeprefix("zstd")) if compression.startswith("zstd") else None
        self._one_array = one_array
        self.each = [self._new(each, compression != "none" and _gains(each, on_disk)) for each in geometries]

    def _new(self, geometry: Geometry, compressed: bool) -> Store:
        if compressed:
            return FrameStore(geometry, self._level)
        return OneArrayStore(geometry) if self._one_array else PlainStore(geometry)

    def prepare(
        self, first: int, envs: np.ndarray, sides: Sequence[Sequence[np.ndarray]], newest: np.ndarray
    ) -> np.ndarray:
        """`sides` holds, for each store, its observations and perhaps its next observations."""
        follows = self.each[0].prepare(first, envs, sides[0], newest)
        for number in range(1, len(self.each)):
            follows &= self.each[number].prepare(first, envs, sides[number], newest)
        return follows

    def commit(self, first: int, sides: Sequence[Sequence[np.ndarray]]) -> None:
        for number, store in enumerate(self.each):
            store.commit(first, sides[number])

    def fetch(self, places: np.ndarray, in_order: bool = False) -> list[Pending]:
        return [store.fetch(places, in_order) for store in self.each]

    def read(self, places: np.ndarray) -> list[np.ndarray]:
        return [store.read(places) for store in self.each]

    def clear(self) -> None:
        for store in self.each:
            store.clear()

    def seal(self) -> None:
        for store in self.each:
            store.seal()

    def memory(self) -> Counter[str]:
        return sum((store.memory() for store in self.each), Counter())

    @property
    def plain_bytes(self) -> int:
        return sum(store.geometry.plain_bytes for store in self.each)

    def state(self, count: int) -> list[_saved.State]:
        return [store.state(count) for store in self.each]

    def restore(self, states: list[_saved.State], oldest: int, count: int) -> None:
        """Each store becomes the kind that was saved, whichever would be chosen today."""
        _saved.expect(len(states) == len(self.each), "the observations do not match their space")
        for number, (store, state) in enumerate(zip(self.each, states, strict=True)):
            compressed, geometry = isinstance(state, dict) and "segments" in state, store.geometry
            fits = geometry.shape and 0 < geometry.obs_bytes <= MAX_BYTES
            _saved.expect(fits or not compressed, "it has compressed observations that cannot be")
            if compressed != isinstance(store, FrameStore):
                self.each[number] = self._new(geometry, compressed)
            self.each[number].restore(state, oldest, count)
