"""A base for codecs in which each frame has one record, and a closed log keeps them lane after lane."""

from typing import ClassVar, TypeVar

import numpy as np

from replaybank import _saved
from replaybank._core import address_of, gather, lane_offsets, lanes_are_rising
from replaybank.codec.log import BYTES, FrameLog, Pixels

Log = TypeVar("Log", bound="LaneLog")


class LaneLog(FrameLog):
    """Index entries `f` and `f + 1` give the offsets of frame `f`'s record, from `starts[lane]` in `data`."""

    OFFSET_MASK: ClassVar[int] = 0xFFFFFFFF  # the bits of an index entry that hold the offset

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self.starts = np.zeros(lanes + 1, np.int64)

    def memory(self) -> dict[str, int]:
        parts = super().memory()
        parts["index"] += self.starts.nbytes
        return parts

    @property
    def payload(self) -> int:
        return sum(self.offsets(self.counts).tolist())

    def offsets(self, frames: np.ndarray) -> np.ndarray:
        """Where the given frame of each lane begins."""
        return lane_offsets(self.index, frames, self.OFFSET_MASK)

    def _tight_starts(self) -> np.ndarray:
        """The `starts` of its lanes if they lie end to end."""
        starts = np.zeros(len(self.counts) + 1, np.int64)
        self.offsets(self.counts).cumsum(out=starts[1:])
        return starts

    def _entry_points(self, frames: np.ndarray) -> np.ndarray:
        """For a frame of each lane, the earliest frame that decoding it reads."""
        return frames

    def _pieces(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The addresses and sizes of the records from frame `first` of each lane on, lane after lane."""
        begin = self.offsets(first)
        return address_of(self.data) + self.starts[:-1] + begin, self.offsets(self.counts) - begin

    def closed(self: Log, first: np.ndarray | None = None) -> tuple[Log, np.ndarray]:
        lost = np.zeros_like(self.counts) if first is None else self._entry_points(first)
        log = type(self)(len(self.counts), self.height, self.width, pixels=self.pixels)
        log.counts = self.counts - lost
        log.index = self._index_from(lost)
        log.index[:, 1:] -= self.offsets(lost).astype(np.uint32)[:, None] * log._written()
        log.starts = log._tight_starts()
        log.data = np.empty(log.starts[-1] + self.PADDING, np.uint8)
        addresses, sizes = self._pieces(lost)
        log.data[log.starts[-1] :] = 0
        gather(log.data, np.cumsum(sizes) - sizes, addresses, sizes)
        return log, lost

    def _check(self, state: _saved.State) -> None:
        _saved.expect(
            lanes_are_rising(self.index, self.counts, self.OFFSET_MASK), "frame offsets run backwards"
        )
        self._move(starts=self._tight_starts())
        _saved.expect(
            self.starts[-1] + self.PADDING == len(self.data), "frame offsets do not match the frame data"
        )

    def _written(self) -> np.ndarray:
        """Which of `index[:, 1:]` stand for frames."""
        return np.arange(self.index.shape[1] - 1) < self.counts[:, None]

    def _sizes(self) -> np.ndarray:
        """The size of every record, lane after lane."""
        return np.diff((self.index & self.OFFSET_MASK).astype(np.int64), axis=1)[self._written()]
