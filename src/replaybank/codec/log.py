"""The interface of a codec: an append-only log of frames, in lanes."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from replaybank import _saved
from replaybank.codec.machine import address_of, array_at, copy, kernel
from replaybank.codec.table import Request, View

Log = TypeVar("Log", bound="FrameLog")
Extent = tuple[bytes, Any]  # a log's `counts`, and how much of its codec's own arrays is in use
SPARE = 24  # size against the time of `add`: an array grows by this fraction, 1 / SPARE, at a time


class Pixels(NamedTuple):
    """What a frame's bytes probably are. It is a hint: a wrong one costs room, but changes no result."""

    size: int  # in bytes
    planar: bool = False  # whether a pixel's three bytes lie in three planes, one below the other

    @property
    def is_wide(self) -> bool:
        """Neither grey nor three colours: most likely depth, or the numbers of objects."""
        return self.size not in (1, 3)


BYTES = Pixels(1)


def roomy(needed: int) -> int:
    """The capacity to grow to. Spare room counts as memory held, so it is kept small."""
    return needed + needed // SPARE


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


def frames_of(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the number of each frame in the runs of a `graft`."""
    lanes, starts, stops = runs.T
    ends = np.cumsum(stops - starts)
    return lanes.repeat(stops - starts), np.arange(ends[-1]) + (stops - ends).repeat(stops - starts)


class FrameLog(ABC):
    """Frames of one size. Each lane is a sequence of its own, and may be empty.

    `index[lane, f + 1]` leads to the records of frame `f`, which a closed log keeps in `data`. A closed log's
    arrays are never written, and may be mapped from a file.

    An open log never changes a byte that an earlier frame needs: it writes past them, or puts a larger array
    in place with `_move`. So a `view` can be read while another thread appends, and an `append` that is
    interrupted leaves the earlier frames readable and the log fit to be closed.
    """

    NAME: ClassVar[str]
    PADDING: ClassVar[int] = 1  # bytes after the last record, which a wide load may touch
    SEGMENT_BYTES: ClassVar[int] = 4 << 20  # the payload worth closing at; it bounds the copy that this makes
    SHARES: ClassVar[bool] = True  # whether a frame costs less after others like it
    HEAD_START: ClassVar[int] = 0  # the bytes that it decodes in the time that a thread takes to wake
    # Whether a frame may be coded against others, of any lane, which `graft` then brings along.
    HAS_REFERENCES: ClassVar[bool] = False

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        self.height, self.width, self.frame_size, self.pixels = height, width, height * width, pixels
        self.counts = np.zeros(lanes, np.int64)
        self.index = np.zeros((lanes, 1), np.uint32)
        self.data = np.zeros(self.PADDING, np.uint8)
        self._index_room = 0  # frames that any one lane can take

    @staticmethod
    def suits(height: int, width: int) -> bool:
        """Whether the codec can hold frames of this size."""
        return True

    @classmethod
    def compile_reading(cls) -> None:
        """Run the kernels of `decode`, on no frames."""
        log, nothing = cls(1, 24, 30), np.zeros(0, np.int64)
        runs, size = nothing.reshape(0, 1, 3), log.frame_size
        cls.decode(
            Request(log.view.row[None], 0, runs, nothing, np.zeros(0, np.uint8), size, size), (size, size)
        )

    @classmethod
    def compile_writing(cls: type[Log]) -> Log:
        """Run the kernels of `append`, and give the log that they wrote."""
        frames, log = (np.arange(4 * 24 * 30) // 7).astype(np.uint8).reshape(4, -1), cls(1, 24, 30)
        log.append(frames, np.zeros(4, np.int64), 4)
        return log

    @classmethod
    def compile(cls) -> None:
        """Run every kernel that storing and sampling need."""
        log = cls.compile_writing().closed(np.ones(1, np.int64))[0]
        cls.compile_reading()
        cls(1, log.height, log.width).restore(log.state())
        log.empty().graft(log, np.array([[0, 0, 1]]))

    @abstractmethod
    def cost(self, bytes_per_frame: float) -> float:
        """A frame's bytes plus a charge for the time that decoding takes, to compare codecs by."""

    @abstractmethod
    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        """Add the first `count` frames, each to its lane. False means that the log is full: close it."""

    @abstractmethod
    def graft(self: Log, source: Log, runs: np.ndarray) -> bool:
        """Add frames of a closed log of the same `kind` to lane 0, without decoding them. False means full.

        Each row of `runs` is a lane, its first frame to take, and the frame after its last.
        """

    @property
    def kind(self) -> tuple[object, ...]:
        """What two logs must have in common for one's records to mean the same in the other."""
        return type(self), self.height, self.width

    def empty(self: Log) -> Log:
        """A log of this kind with one lane, for `graft` alone."""
        return type(self)(1, self.height, self.width)

    @staticmethod
    @abstractmethod
    def decode(request: Request, frame_sizes: tuple[int, int]) -> None:
        """Write the frames asked for, on any thread. `frame_sizes` bounds those of the table's logs."""

    @abstractmethod
    def closed(self: Log, first: np.ndarray | None = None) -> tuple[Log, np.ndarray]:
        """A read-only copy with no spare room, and without what only frames before `first` need.

        Also gives the number of frames that each lane lost, by which its frame numbers have gone down.
        """

    def has_hidden_frames(self) -> bool:
        """Whether a closed log holds more than its lanes' frames: one that is only coded against."""
        return False

    @abstractmethod
    def _check(self, state: _saved.State) -> None:
        """Take the codec's own part of a saved log, and refuse whatever a kernel could not safely read."""

    def check_fully(self) -> None:  # noqa: B027 (for most codecs, `_check` leaves nothing)
        """Refuse a restored log that is safe to read, but that `decode` would fail on. It may be slow."""

    @property
    @abstractmethod
    def payload(self) -> int:
        """The bytes that the frames take, without spare room."""

    @property
    def outlay(self) -> int:
        """The payload of an open log, with any large and rare cost spread over the frames that it serves."""
        return self.payload

    def _arrays(self) -> tuple[np.ndarray, ...]:
        """The codec's own arrays that `decode` reads. See `table.own_columns`."""
        return ()

    def _describe(self) -> View:
        row = [0, self.height, self.width, len(self.counts), 0, address_of(self.index)]
        row += [self.index.shape[1], address_of(self.data), len(self.data), 0]
        for array in (own := self._arrays()):
            row += [address_of(array), array.size]
        return View(np.array(row, np.int64), (self.index, self.data, own), type(self))

    @cached_property
    def view(self) -> View:
        """The log as the kernels see it. It is a new object whenever an array has moved."""
        return self._describe()

    def extent(self) -> Extent:
        """How much it holds now, which `view` does not say."""
        return self.counts.tobytes(), None

    def _move(self, **attributes: object) -> None:
        """Replace arrays, in one step that no interrupt can split."""
        moved = vars(self) | attributes
        moved.pop("view", None)
        self.__dict__ = moved

    def __getstate__(self) -> None:
        raise TypeError("A frame log holds addresses, so it cannot be copied or pickled. Use its state().")

    def memory(self) -> dict[str, int]:
        """The bytes held, by part, spare room included."""
        return {"frames": self.size, "index": self.counts.nbytes + self.index.nbytes}

    @property
    def size(self) -> int:
        """The bytes set aside for records. Unlike `payload`, it is quick to work out."""
        return len(self.data)

    def _widen_index(self, lanes: np.ndarray) -> None:
        """Make room in the index for a frame in each of these lanes."""
        self._index_room -= len(lanes)
        if self._index_room < 0:
            needed = int((self.counts + np.bincount(lanes, minlength=len(self.counts))).max()) + 1
            if needed > self.index.shape[1]:
                spare = max(16, 256 // len(self.counts))
                self._move(index=resized(self.index, roomy(needed) + spare, axis=1))
            self._index_room = self.index.shape[1] - needed

    def _index_from(self, first: np.ndarray) -> np.ndarray:
        """The index of each lane's frames from `first` on, with zeros for what it does not use."""
        columns = first[:, None] + np.arange((self.counts - first).max() + 1)
        index = np.take_along_axis(self.index, np.minimum(columns, self.counts[:, None]), 1)
        index[:, 0] = index[columns > self.counts[:, None]] = 0
        return index

    def state(self) -> _saved.State:
        """The arrays of a closed log, not copied."""
        return {"codec": self.NAME, "counts": self.counts, "index": self.index, "data": self.data}

    def restore(self, state: _saved.State) -> None:
        """Turn this empty log into the closed one that was saved."""
        lanes = len(self.counts)
        self._move(
            counts=_saved.array(state, "counts", np.int64, lanes).copy(),
            index=_saved.array(state, "index", np.uint32, lanes, None, written=False),
            data=_saved.array(state, "data", np.uint8, None, written=False),
        )
        fits = self.counts.min() >= 0 and self.counts.max() + 1 == self.index.shape[1]
        _saved.expect(fits and not self.index[:, 0].any(), "a frame index does not match its frame counts")
        self._check(state)
