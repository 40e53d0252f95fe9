"""The interface of a codec: an append-only log of frames, in lanes."""

import mmap
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from replaybank import _core, _saved

Log = TypeVar("Log", bound="FrameLog")
# From a log's view: its `counts`, and how much of its codec's own arrays is in use.
Extent = tuple[bytes, Any]
_LEAST_MAPPED = 64 << 10  # bytes
SPARE = 24  # size against the time of `add`: an array grows by this fraction, 1 / SPARE, at a time


class _Reserve(mmap.mmap):
    """Private memory that an array can grow into."""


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


def extended(array: np.ndarray, length: int) -> np.ndarray:
    """`array` with zeros after it. The two may share their memory.

    A large one lies in a mapping of twice its size, whose pages take no memory until they are written. So it
    is seldom copied.
    """
    shape = length, *array.shape[1:]
    size = prod(shape) * array.itemsize
    if size < _LEAST_MAPPED:
        return resized(array, length)
    if isinstance(array.base, _Reserve) and size <= len(array.base):
        return np.ndarray(shape, array.dtype, array.base)
    reserve = _Reserve(-1, 2 * size, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # A kernel with no huge pages refuses.
            reserve.madvise(mmap.MADV_NOHUGEPAGE)
    result = np.ndarray(shape, array.dtype, reserve)
    result[: len(array)] = array
    return result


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
    SPARE_ENTRIES: ClassVar[int] = 256  # of the index, over all lanes, when it grows
    SHARES: ClassVar[bool] = True  # whether a frame costs less after others like it
    # Whether a frame may be coded against others, of any lane, which `merge` then brings along.
    HAS_REFERENCES: ClassVar[bool] = False

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        self.height = height
        self.width = width
        self.frame_size = height * width
        self.pixels = pixels
        self.counts = np.zeros(lanes, np.int64)
        self.index = np.zeros((lanes, 1), np.uint32)
        self.data = np.zeros(self.PADDING, np.uint8)

    @staticmethod
    def suits(height: int, width: int) -> bool:
        """Whether the codec can hold frames of this size."""
        return True

    @abstractmethod
    def cost(self, bytes_per_frame: float) -> float:
        """A frame's bytes plus a charge for the time that decoding takes, to compare codecs by."""

    @abstractmethod
    def _new_encoder(self) -> Any:
        """The core's encoder for this codec, or None if the codec overrides `append`."""

    @cached_property
    def encoder(self) -> Any:
        if (encoder := self._new_encoder()) is not None:
            encoder.attach(self)
        return encoder

    def append(self, frames: np.ndarray, lanes: np.ndarray) -> bool:
        """Add each frame to its lane. False means that the log is full: close it."""
        done = self.encoder.encode(frames, lanes)
        while done < len(lanes):
            if not self.make_room(lanes[done:]):
                return False
            done += self.encoder.encode(frames[done:], lanes[done:])
        return True

    def make_room(self, waiting: np.ndarray) -> bool:
        """The encoder has stopped short of frames for these lanes. False means that the log is full."""
        has_room = self._grow(waiting)
        self.encoder.attach(self)
        return has_room

    @abstractmethod
    def _grow(self, waiting: np.ndarray) -> bool:
        """Make room for the first of those frames at least."""

    @abstractmethod
    def merge(self: Log, source: Log, lanes: np.ndarray, frames: np.ndarray) -> bool:
        """Add frames of a closed log of the same `kind` to lane 0, without decoding them. False means full.

        `lanes` and `frames` give the lane and the number of each.
        """

    @property
    def kind(self) -> tuple[object, ...]:
        """What two logs must have in common for one's records to mean the same in the other."""
        return type(self), self.height, self.width

    def empty(self: Log) -> Log:
        """A log of this kind with one lane, for `merge` alone."""
        return type(self)(1, self.height, self.width)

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
        """Take the codec's own part of a saved log, and refuse whatever the core could not safely read."""

    def check_fully(self) -> None:  # noqa: B027 (for most codecs, `_check` leaves nothing)
        """Refuse a restored log that is safe to read, but that decoding would fail on. It may be slow."""

    @property
    @abstractmethod
    def payload(self) -> int:
        """The bytes that the frames take, without spare room."""

    @property
    def amortized_bytes(self) -> int:
        """The payload of an open log, with any large and rare cost spread over the frames that it serves."""
        return self.payload

    @abstractmethod
    def _new_view(self) -> _core.LogView: ...

    @cached_property
    def view(self) -> _core.LogView:
        """The log as the core reads it. It is a new object whenever an array has moved."""
        return self._new_view()

    def _move(self, **attributes: object) -> None:
        """Replace arrays, in one step that no interrupt can split."""
        moved = vars(self) | attributes
        moved.pop("view", None)
        self.__dict__ = moved

    def __getstate__(self) -> None:
        raise TypeError("A frame log holds addresses, so it cannot be copied or pickled. Use its state().")

    def memory(self) -> dict[str, int]:
        """The bytes held, by part, spare room included."""
        encoder = vars(self).get("encoder")
        return {
            "frames": self.size,
            "index": self.counts.nbytes + self.index.nbytes,
            "working memory": 0 if encoder is None else encoder.nbytes,
        }

    @property
    def size(self) -> int:
        """The bytes set aside for records. Unlike `payload`, it is quick to work out."""
        return len(self.data)

    def _widen_index(self, lanes: np.ndarray) -> None:
        """Make room in the index for a frame in each of these lanes."""
        counts = self.counts + np.bincount(lanes, minlength=len(self.counts))
        needed = counts.item(counts.argmax()) + 1
        spare = max(16, self.SPARE_ENTRIES // len(counts))
        if needed + spare // 2 > self.index.shape[1]:  # while it has stopped anyway
            self._resize_index(roomy(needed) + spare)

    def _resize_index(self, width: int) -> None:
        self._move(index=resized(self.index, width, axis=1))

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
