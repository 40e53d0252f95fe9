"""A base for codecs that read each record on its own, so that a lane's records need not lie together.

While such a log is open, records go into chunks in the order of their arrival, and are not copied until it
closes. So an `append` costs the same however large the log is, and however many lanes it has.
"""

import numpy as np

from replaybank.codec import table
from replaybank.codec.lanes import LaneLog
from replaybank.codec.log import BYTES, SPARE, Pixels, frames_of, gather, resized, roomy
from replaybank.codec.machine import address_of, array_at, inline, kernel, macro
from replaybank.codec.table import View, lane_index, lane_start

UNSHARED = -1
_LEAST_CHUNK = 1024


class Chunks:
    """Memory that grows a little at a time, and never moves."""

    def __init__(self, padding: int) -> None:
        self._padding, self._arrays, self.nbytes = padding, list[np.ndarray](), 0

    def add(self, size: int) -> np.ndarray:
        """A new chunk, with room for a whole number of records of `size` bytes and padding after it."""
        room = size * max(max(self.nbytes // SPARE, _LEAST_CHUNK) // size, 1)
        self._arrays.append(np.empty(room + self._padding, np.uint8))
        self.nbytes += room + self._padding
        return self._arrays[-1][:room]


@kernel
def _enter(
    lanes: np.ndarray,
    sizes: np.ndarray,
    address: int,
    counts: np.ndarray,
    index: np.ndarray,
    places: np.ndarray,
) -> None:
    for record, lane in enumerate(lanes):
        places[lane, counts[lane]], address = address, address + sizes[record]
        index[lane, counts[lane] + 1] = index[lane, counts[lane]] + sizes[record]
        counts[lane] += 1


class RecordLog(LaneLog):
    """`places[lane, frame]` is the address of an open log's record. `index` gives its size."""

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self.places = np.zeros((lanes, 0), np.int64)
        self._chunks = Chunks(self.PADDING)
        self._free = self.data[:0]  # the unused end of the last chunk
        self._free_end = address_of(self.data)

    def _describe(self) -> View:
        row, kept, codec = super()._describe()
        row[table.PLACES] = address_of(self.places) if self.places.size else 0
        return View(row, (*kept, self.places, self._chunks), codec)

    def memory(self) -> dict[str, int]:
        parts = super().memory()
        parts["index"] += self.places.nbytes
        return parts

    @property
    def size(self) -> int:
        return len(self.data) + self._chunks.nbytes

    def records(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A copy of a closed log's records in these runs, and the size of each."""
        lanes, frames = frames_of(runs)
        begins = self.index[lanes, frames].astype(np.int64)
        sizes = self.index[lanes, frames + 1] - begins
        data = np.empty(sizes.sum(), np.uint8)
        gather(data, np.cumsum(sizes) - sizes, address_of(self.data) + self.starts[lanes] + begins, sizes)
        return data, sizes

    def graft(self, source: "RecordLog", runs: np.ndarray) -> bool:
        data, sizes = source.records(runs)
        return self.extend(np.zeros(len(sizes), np.int64), address_of(data) + sizes.cumsum() - sizes, sizes)

    def extend(self, lanes: np.ndarray, addresses: np.ndarray, sizes: np.ndarray) -> bool:
        """Add the records at these addresses, each to its lane. False means full."""
        if int(self.offsets(self.counts).max()) + (total := int(sizes.sum())) > self.OFFSET_MASK:
            return False
        self._make_room(int((self.counts + np.bincount(lanes, minlength=len(self.counts))).max()), total)
        gather(self._free, sizes.cumsum() - sizes, addresses, sizes)
        address, self._free = self._free_end - len(self._free), self._free[total:]
        _enter(lanes, sizes, address, self.counts, self.index, self.places)
        return True

    def _make_room(self, frames: int, size: int) -> None:
        """For a lane of so many frames in all, and for so many more bytes in one piece."""
        if frames >= self.index.shape[1]:
            width = roomy(frames) + 16
            self._move(index=resized(self.index, width, 1), places=resized(self.places, width, 1))
        if size > len(self._free):
            self._free = self._chunks.add(size)
            self._free_end = address_of(self._free) + len(self._free)

    def _write(self, lane: int, record: np.ndarray) -> None:
        number, size = self.counts.item(lane), len(record)
        self._make_room(number + 1, size)
        self._free[:size], self.places[lane, number] = record, self._free_end - len(self._free)
        self._free = self._free[size:]
        self.index[lane, number + 1] = self.index.item(lane, number) + size
        self.counts[lane] = number + 1

    def _pieces(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.places.size:
            return super()._pieces(first)
        kept = self._written() & (np.arange(self.index.shape[1] - 1) >= first[:, None])
        return self.places[:, :-1][kept], np.diff(self.index, axis=1)[kept].astype(np.int64)


@inline
def _span(about: np.ndarray, lane: int, frame: int) -> tuple[int, int]:
    index = lane_index(about, lane)
    if about[table.PLACES]:
        width = about[table.INDEX_WIDTH]
        address = array_at(about[table.PLACES] + 8 * lane * width, width, np.int64)[frame]
    else:
        address = about[table.DATA] + lane_start(about, lane) + index[frame]
    return address, index[frame + 1] - np.int64(index[frame])


@macro
def record_of(about: np.ndarray, lane: int, frame: int) -> np.ndarray:
    address, size = _span(about, lane, frame)
    return array_at(address, size, np.uint8)


@inline
def targets(
    runs: np.ndarray, item: int, side: int, before: int, frame: int, frame_size: int, size: int, stride: int
) -> tuple[int, int]:
    """A frame's place in the output, and a place that has it already, or UNSHARED.

    That is in the item's first side, or in the first side of the item `before` it, which may be -1.
    """
    at = side * stride + (item + 1) * size - (runs[item, side, 2] - frame) * frame_size
    other = item if side else before
    if other < 0 or runs[other, 0, 0] != runs[item, side, 0] or runs[other, 0, 1] != runs[item, side, 1]:
        return at, UNSHARED
    behind = (runs[other, 0, 2] - frame) * frame_size
    return at, (other + 1) * size - behind if 0 < behind <= size else UNSHARED
