"""A base for codecs that read each record on its own, so that a lane's records need not lie together.

While such a log is open, records go into chunks in the order of their arrival, and are not copied until it
closes. So an `append` costs the same however large the log is, and however many lanes it has.
"""

import numpy as np

from replaybank import _core
from replaybank._core import address_of, gather
from replaybank.codec.lanes import LaneLog
from replaybank.codec.log import BYTES, SPARE, Pixels, resized

_LEAST_CHUNK = 1024


class Chunks(_core.FreeSpace):
    """Memory that grows a little at a time, and never moves. `size` is what is free of the last chunk."""

    def __init__(self, padding: int) -> None:
        super().__init__()
        self._padding = padding
        self._arrays: list[np.ndarray] = []
        self.nbytes = 0

    def make_room(self, size: int) -> None:
        """For a record of this size. A new chunk holds a whole number of those, and padding after them."""
        if size > self.size:
            room = size * max(max(self.nbytes // SPARE, _LEAST_CHUNK) // size, 1)
            self._arrays.append(np.empty(room + self._padding, np.uint8))
            self.nbytes += room + self._padding
            self.use(self._arrays[-1][:room])


class RecordLog(LaneLog):
    """`addresses[lane, frame]` is where an open log's record lies. `index` gives its size."""

    SPARE_ENTRIES = 0

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self.addresses = np.zeros((lanes, 0), np.int64)
        self.chunks = Chunks(self.PADDING)

    def memory(self) -> dict[str, int]:
        parts = super().memory()
        parts["index"] += self.addresses.nbytes
        return parts

    @property
    def size(self) -> int:
        return len(self.data) + self.chunks.nbytes

    def records(self, lanes: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A copy of a closed log's records of these frames, and the size of each."""
        begins = self.index[lanes, frames].astype(np.int64)
        sizes = self.index[lanes, frames + 1] - begins
        data = np.empty(sizes.sum(), np.uint8)
        gather(data, np.cumsum(sizes) - sizes, address_of(self.data) + self.starts[lanes] + begins, sizes)
        return data, sizes

    def merge(self, source: "RecordLog", lanes: np.ndarray, frames: np.ndarray) -> bool:
        data, sizes = source.records(lanes, frames)
        return self.extend(np.zeros(len(sizes), np.int64), address_of(data) + sizes.cumsum() - sizes, sizes)

    def extend(self, lanes: np.ndarray, addresses: np.ndarray, sizes: np.ndarray) -> bool:
        """Add the records at these addresses, each to its lane. False means full."""
        total = int(sizes.sum())
        if int(self.offsets(self.counts).max()) + total > self.OFFSET_MASK:
            return False
        self._widen_index(lanes)
        self.chunks.make_room(total)
        _core.add_records(self, lanes, addresses, sizes)
        return True

    def _grow(self, waiting: np.ndarray) -> bool:
        self._widen_index(waiting)
        self.chunks.make_room(self.chunks.wanted)
        return True

    def _resize_index(self, width: int) -> None:
        self._move(index=resized(self.index, width, 1), addresses=resized(self.addresses, width, 1))

    def _pieces(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.addresses.size:
            return super()._pieces(first)
        kept = self._written() & (np.arange(self.index.shape[1] - 1) >= first[:, None])
        return self.addresses[:, :-1][kept], np.diff(self.index, axis=1)[kept].astype(np.int64)
