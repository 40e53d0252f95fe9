"""The interface of a codec: an append-only log of frames, in lanes."""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar

import numpy as np

from replaybank import _saved
from replaybank.codec.machine import address_of, array_at, copy, kernel
from replaybank.codec.table import Request, View

Log = TypeVar("Log", bound="FrameLog")


def roomy(needed: int) -> int:
    """The capacity to grow to. Spare room counts as memory held, so it is kept to a sixteenth."""
    return needed + needed // 16


def resized(array: np.ndarray, length: int, axis: int = 0) -> np.ndarray:
    """A copy of `array`, cut or padded with zeros along one axis."""
    result = np.zeros((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    common = (slice(None),) * axis + (slice(min(length, array.shape[axis])),)
    result[common] = array[common]
    return result


@kernel
def gather(target: np.ndarray, offsets: np.ndarray, addresses: np.ndarray, sizes: np.ndarray) -> None:
    """Copy pieces of memory to the given offsets of `target`."""
    for piece in range(len(sizes)):
        copy(target, offsets[piece], array_at(addresses[piece], sizes[piece], np.uint8), 0, sizes[piece])


class FrameLog(ABC):
    """Frames of one size. Each lane is a sequence of its own, and each frame has a record of bytes.

    In a closed log, frame `f` of a lane is the part of `data` from `offset(index[lane, f])` to
    `offset(index[lane, f + 1])`, counted from `starts[lane]`. Its arrays are never written, and may be mapped
    from a file.

    An open log never changes a byte that an earlier frame needs: it writes past them, or puts a larger array
    in place with `_move`. So a `view` can be read while another thread appends, and an `append` that is
    interrupted leaves the earlier frames readable and the log fit to be closed.
    """

    NAME: ClassVar[str]
    OFFSET_MASK: ClassVar[int] = 0xFFFFFFFF  # the bits of an index entry that hold the offset
    PADDING: ClassVar[int] = 1  # bytes after the last record, which a wide load may touch
    SHARES: ClassVar[bool] = True  # whether a frame costs less after others like it

    def __init__(self, lanes: int, height: int, width: int) -> None:
        self.height, self.width = height, width
        self.counts = np.zeros(lanes, np.int64)
        self.starts = np.zeros(lanes + 1, np.int64)
        self.index = np.zeros((lanes, 1), np.uint32)
        self.data = np.zeros(self.PADDING, np.uint8)
        self._view: View | None = None

    @staticmethod
    def suits(height: int, width: int) -> bool:
        """Whether the codec can hold frames of this size."""
        return True

    @staticmethod
    @abstractmethod
    def cost(bytes_per_frame: float, frame_size: int) -> float:
        """A frame's bytes plus a charge for the time that decoding takes, to compare codecs by."""

    @abstractmethod
    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        """Add the first `count` frames, each to its lane. False means that the log is full: close it."""

    @staticmethod
    @abstractmethod
    def decode(request: Request, frame_sizes: tuple[int, int]) -> None:
        """Write the frames asked for, on any thread. `frame_sizes` bounds those of the table's logs."""

    @abstractmethod
    def _check(self) -> None:
        """Refuse saved records that a kernel could not safely read."""

    def _arrays(self) -> tuple[np.ndarray, ...]:
        """The codec's own arrays that `decode` reads. See `table.own_columns`."""
        return ()

    def _describe(self) -> View:
        row = [0, self.height, self.width, len(self.counts), address_of(self.starts), address_of(self.index)]
        row += [self.index.shape[1], address_of(self.data), len(self.data), 0]
        for array in (own := self._arrays()):
            row += [address_of(array), array.size]
        return View(np.array(row, np.int64), (self.starts, self.index, self.data, own))

    @property
    def view(self) -> View:
        """The log as the kernels see it. It is a new object whenever an array has moved."""
        if self._view is None:
            self._view = self._describe()
        return self._view

    def _move(self, **attributes: object) -> None:
        """Replace arrays, in one step that no interrupt can split."""
        self.__dict__.update(attributes, _view=None)

    def __getstate__(self) -> None:
        raise TypeError("A frame log holds addresses, so it cannot be copied or pickled. Use its state().")

    def memory(self) -> dict[str, int]:
        """The bytes held, by part, spare room included."""
        return {"frames": self.size, "index": self.counts.nbytes + self.starts.nbytes + self.index.nbytes}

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

    def _entry_points(self, frames: np.ndarray) -> np.ndarray:
        """For a frame of each lane, the earliest frame that decoding it reads."""
        return frames

    def _pieces(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The addresses and sizes of the records from frame `first` of each lane on, lane after lane."""
        begin = self.offsets(first)
        return address_of(self.data) + self.starts[:-1] + begin, self.offsets(self.counts) - begin

    def closed(self: Log, first: np.ndarray | None = None) -> tuple[Log, np.ndarray]:
        """A read-only copy with no spare room, and without what only frames before `first` need.

        Also gives the number of frames that each lane lost, by which its frame numbers have gone down.
        """
        lost = np.zeros_like(self.counts) if first is None else self._entry_points(first)
        log = type(self)(len(self.counts), self.height, self.width)
        log.counts = self.counts - lost
        columns = np.minimum(lost[:, None] + np.arange(log.counts.max() + 1), self.counts[:, None])
        log.index = np.take_along_axis(self.index, columns, 1) - self.offsets(lost).astype(np.uint32)[:, None]
        log.index[:, 0] = 0
        log.index[:, 1:] *= log._written()
        log.starts = np.concatenate([[0], np.cumsum(log.offsets(log.counts))])
        log.data, (addresses, sizes) = np.empty(log.starts[-1] + self.PADDING, np.uint8), self._pieces(lost)
        log.data[log.starts[-1] :] = 0
        gather(log.data, np.cumsum(sizes) - sizes, addresses, sizes)
        return log, lost

    def state(self) -> _saved.State:
        """The arrays of a closed log, not copied."""
        return {"codec": self.NAME, "counts": self.counts, "index": self.index, "data": self.data}

    def restore(self, state: _saved.State) -> None:
        """Turn this empty log into the closed one that was saved."""
        lanes = len(self.counts)
        self.counts = _saved.array(state, "counts", np.int64, lanes).copy()
        self.index = _saved.array(state, "index", np.uint32, lanes, None)
        self.data = _saved.array(state, "data", np.uint8, None)
        fits = (self.counts > 0).all() and self.counts.max() + 1 == self.index.shape[1]
        _saved.expect(fits and not self.index[:, 0].any(), "a frame index does not match its frame counts")
        _saved.expect((self._sizes() >= 0).all(), "frame offsets run backwards")
        self._move(starts=np.concatenate([[0], np.cumsum(self.offsets(self.counts))]))
        _saved.expect(
            self.starts[-1] + self.PADDING == len(self.data), "frame offsets do not match the frame data"
        )
        self._check()

    def _written(self) -> np.ndarray:
        """Which of `index[:, 1:]` stand for frames."""
        return np.arange(self.index.shape[1] - 1) < self.counts[:, None]

    def _sizes(self) -> np.ndarray:
        """The size of every record, lane after lane."""
        return np.diff((self.index & self.OFFSET_MASK).astype(np.int64), axis=1)[self._written()]
