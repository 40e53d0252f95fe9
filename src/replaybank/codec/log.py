"""What the codecs share: an append-only log of frames, in lanes."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from replaybank import _saved

# A log describes itself to the decoding kernels in one row of int64, so that one call can read from many
# logs. These are its columns: addresses of arrays, each followed by the array's length, and the geometry.
(CODEC, HEIGHT, WIDTH, STARTS, LANES, INDEX, INDEX_WIDTH, DATA, DATA_SIZE) = range(9)
(TILES, TILE_COUNT, BLOCKS, BLOCK_COUNT, BASE, ORIGINS, PLACES) = range(9, 16)
(KEYS, KEYS_SIZE, KEY_ENDS, KEY_ENDS_SIZE, COLUMNS) = range(16, 21)
TILED, PACKED, RICE = range(3)


def roomy(needed: int) -> int:
    """The capacity to grow to. Spare room counts as memory held, so it is kept to a sixteenth."""
    return needed + needed // 16


def resized(array: np.ndarray, length: int, axis: int = 0) -> np.ndarray:
    """A copy of `array`, cut or padded with zeros along one axis."""
    result = np.zeros((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    common = (slice(None),) * axis + (slice(min(length, array.shape[axis])),)
    result[common] = array[common]
    return result


class FrameLog(ABC):
    """Frames of one size. Each lane is a sequence of its own, whose records lie side by side in `data`.

    Frame `f` of a lane is the record from `offset(index[lane, f])` to `offset(index[lane, f + 1])`, counted
    from `starts[lane]`. The log owns its arrays. Whoever keeps the addresses in `description` must keep the
    log, and must look again after an `append`: when an array has moved, `description` is a new object.
    """

    NAME: ClassVar[str]
    OFFSET_MASK: ClassVar[int] = 0xFFFFFFFF  # the bits of an index entry that hold the offset

    def __init__(self, lanes: int, height: int, width: int) -> None:
        self.height, self.width = height, width
        self.counts = np.zeros(lanes, np.int64)
        self.starts = np.zeros(lanes + 1, np.int64)
        self.index = np.zeros((lanes, 1), np.uint32)
        self.data = np.zeros(1, np.uint8)  # one byte past the end, for four-byte loads of three-byte records

    @staticmethod
    def suits(height: int, width: int) -> bool:
        """Whether the codec can hold frames of this size."""
        return True

    @abstractmethod
    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        """Add the first `count` frames, each to its lane. False means that the log is full: close it."""

    @abstractmethod
    def _check(self) -> None:
        """Refuse saved records that a kernel could not safely read."""

    @cached_property
    def description(self) -> np.ndarray:
        return self._describe()

    def _describe(self) -> np.ndarray:
        row = np.zeros(COLUMNS, np.int64)
        row[[CODEC, HEIGHT, WIDTH]] = PACKED, self.height, self.width
        row[[STARTS, LANES]] = self.starts.ctypes.data, len(self.counts)
        row[[INDEX, INDEX_WIDTH]] = self.index.ctypes.data, self.index.shape[1]
        row[[DATA, DATA_SIZE]] = self.data.ctypes.data, len(self.data)
        return row

    def memory(self) -> dict[str, int]:
        """The bytes held, by part, spare room included."""
        return {
            "frames": self.data.nbytes,
            "index": self.counts.nbytes + self.starts.nbytes + self.index.nbytes,
        }

    @property
    def size(self) -> int:
        """The bytes set aside for records. Unlike `payload`, it is quick to work out."""
        return len(self.data)

    @property
    def payload(self) -> int:
        """The bytes that the frames take, without spare room."""
        return int(self.offsets(self.counts).sum())

    def offsets(self, frames: np.ndarray) -> np.ndarray:
        """Where the given frame of each lane begins."""
        return (self.index[np.arange(len(frames)), frames] & self.OFFSET_MASK).astype(np.int64)

    def _reserve(self, frames: int, room: int) -> None:
        """Make room for so many more frames, and so many more bytes, in every lane."""
        if (needed := int(self.counts.max()) + frames + 1) > self.index.shape[1]:
            self.index = resized(self.index, roomy(needed) + 16, axis=1)
        used = self.offsets(self.counts)
        if (used + room > np.diff(self.starts)).any():
            self.starts, self.data = self._laid_out(np.zeros_like(used), used, used + used // 16 + 2 * room)
        self.__dict__.pop("description", None)

    def _write(self, lane: int, record: np.ndarray) -> None:
        """Add a frame whose index entry is no more than its offset."""
        number = int(self.counts[lane])
        begin = int(self.index[lane, number])
        end = begin + len(record)
        if number + 1 >= self.index.shape[1] or self.starts[lane] + end > self.starts[lane + 1]:
            self._reserve(1, len(record))
        self.data[self.starts[lane] + begin : self.starts[lane] + end] = record
        self.index[lane, number + 1] = end
        self.counts[lane] = number + 1

    def _laid_out(
        self, begin: np.ndarray, end: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        starts = np.concatenate([[0], np.cumsum(sizes)])
        data = np.zeros(starts[-1] + 1, np.uint8)
        for to, at, size in zip(starts.tolist(), self.starts[:-1] + begin, end - begin, strict=False):
            data[to : to + size] = self.data[at : at + size]
        return starts, data

    def _entry_points(self, frames: np.ndarray) -> np.ndarray:
        """For a frame of each lane, the earliest frame that decoding it reads."""
        return frames

    def closed(self, first: np.ndarray | None = None) -> tuple[Self, np.ndarray]:
        """A read-only copy with no spare room, and without what only frames before `first` need.

        Also gives the number of frames that each lane lost, by which its frame numbers have gone down.
        """
        lost = np.zeros_like(self.counts) if first is None else self._entry_points(first)
        begin, end = self.offsets(lost), self.offsets(self.counts)
        log = type(self)(len(self.counts), self.height, self.width)
        log.counts = self.counts - lost
        log.starts, log.data = self._laid_out(begin, end, end - begin)
        log.index = np.zeros((len(lost), log.counts.max() + 1), np.uint32)
        for lane, (skip, count) in enumerate(zip(lost, log.counts, strict=True)):
            log.index[lane, 1 : count + 1] = self.index[lane, skip + 1 : skip + count + 1] - begin[lane]
        return log, lost

    def state(self) -> _saved.State:
        """The arrays of a closed log, not copied."""
        return {"codec": self.NAME, "counts": self.counts, "index": self.index, "data": self.data}

    def restore(self, state: _saved.State) -> None:
        """Turn this empty log into the closed one that was saved."""
        lanes = len(self.counts)
        self.counts = _saved.array(state, "counts", np.int64, lanes)
        self.index = _saved.array(state, "index", np.uint32, lanes, None)
        self.data = _saved.array(state, "data", np.uint8, None)
        fits = (self.counts > 0).all() and self.counts.max() + 1 == self.index.shape[1]
        _saved.expect(fits and not self.index[:, 0].any(), "a frame index does not match its frame counts")
        _saved.expect((self._sizes() >= 0).all(), "frame offsets run backwards")
        self.starts = np.concatenate([[0], np.cumsum(self.offsets(self.counts))])
        _saved.expect(self.starts[-1] + 1 == len(self.data), "frame offsets do not match the frame data")
        self._check()

    def _written(self) -> np.ndarray:
        """Which of `index[:, 1:]` stand for frames."""
        return np.arange(self.index.shape[1] - 1) < self.counts[:, None]

    def _sizes(self) -> np.ndarray:
        """The size of every record, lane after lane."""
        return np.diff((self.index & self.OFFSET_MASK).astype(np.int64), axis=1)[self._written()]
