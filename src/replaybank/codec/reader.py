"""Reading a batch of frames from many logs at once, on one thread or several."""

import copy
from collections.abc import Sequence
from functools import partial
from operator import is_
from typing import NamedTuple

import numpy as np

from replaybank.codec.log import FrameLog
from replaybank.codec.machine import kernel
from replaybank.codec.table import ALIGNMENT, CODEC, HEIGHT, WIDTH, Request, View
from replaybank.codec.threads import in_parts


@kernel
def to_alignment(out: np.ndarray) -> int:
    """Python's own ways to an address take several times as long."""
    return -np.int64(out.ctypes.data) % ALIGNMENT  # type: ignore[return-value]


def _with_row(rows: np.ndarray, number: int, view: View) -> None:
    rows[number, CODEC + 1 : len(view.row)] = view.row[CODEC + 1 :]


class Output(NamedTuple):
    """Memory to decode into: a run goes to `out[begin + side * stride + item * size]`."""

    out: np.ndarray
    begin: int
    stride: int


class Reader:
    """Reads the frames that some logs had when their views were taken. It needs no lock."""

    __slots__ = ("_codecs", "_frame_sizes", "_rows", "views")

    def __init__(self, views: Sequence[View]) -> None:
        self.views, self._codecs = list(views), tuple(dict.fromkeys(view.codec for view in views))
        self._rows = np.zeros((len(views), max(len(view.row) for view in views)), np.int64)
        self._rows[:, CODEC] = [self._codecs.index(view.codec) for view in views]
        for number, view in enumerate(views):
            _with_row(self._rows, number, view)
        sizes = self._rows[:, HEIGHT] * self._rows[:, WIDTH]
        self._frame_sizes = int(sizes.min()), int(sizes.max())

    def renewed(self, views: Sequence[View]) -> "Reader":
        """A reader with later views of the last few logs."""
        first = len(self.views) - len(views)
        if all(map(is_, views, self.views[first:])):
            return self
        reader = copy.copy(self)
        reader.views, reader._rows = [*self.views[:first], *views], self._rows.copy()
        for number, view in enumerate(views, first):
            _with_row(reader._rows, number, view)
        return reader

    def read(
        self,
        runs: np.ndarray,
        size: int,
        order: np.ndarray | None = None,
        threads: int = 1,
        into: Output | None = None,
    ) -> tuple[np.ndarray, int, int]:
        """Decode runs of consecutive frames, `size` bytes each, `into` an output or into a new one. Gives
        that.

        `runs[item, side]` is (log, lane, the number of the frame after the run). An item has one side or two,
        and frames that they share are decoded once. Log -1 is skipped. The items are taken in `order`, which
        is fastest when it brings together frames that look alike. A large batch is split over up to
        `threads`.
        """
        items, sides, _ = runs.shape
        if into is None:
            # One allocation for both sides: malloc keeps a freed block of that size for the next batch, but
            # gives two of half the size back to the system, and then every page faults again.
            stride = -(-items * size // ALIGNMENT) * ALIGNMENT
            out = np.empty(sides * stride + ALIGNMENT, np.uint8)
            begin = to_alignment(out)
        else:
            out, begin, stride = into
        order = np.arange(items) if order is None else order
        if threads == 1:
            self._decode(runs, out[begin:], size, stride, order)
        else:
            work = partial(self._decode, runs, out[begin:], size, stride)
            in_parts(work, order, sides * size, threads, self._codecs[-1].HEAD_START)
        return out, begin, stride

    def _decode(self, runs: np.ndarray, out: np.ndarray, size: int, stride: int, part: np.ndarray) -> None:
        for number, codec in enumerate(self._codecs):  # `self` keeps the arrays alive while a thread works
            request = tuple.__new__(Request, (self._rows, number, runs, part, out, size, stride))
            codec.decode(request, self._frame_sizes)


def _read_runs(source: FrameLog, runs: np.ndarray, length: int) -> np.ndarray:
    """The frames of runs in one log, each run of `length` frames."""
    size = length * source.frame_size
    out, begin, _ = Reader([source.view]).read(runs, size)
    return out[begin : begin + len(runs) * size].reshape(-1, source.frame_size)


def read_frames(source: FrameLog, lanes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """One frame of each of these lanes."""
    return _read_runs(source, np.stack([0 * lanes, lanes, frames + 1], 1)[:, None], 1)


def read_lane(source: FrameLog, lane: int, count: int) -> np.ndarray:
    """The newest frames of a lane, at most `count`."""
    end = int(source.counts[lane])
    return _read_runs(source, np.array([[[0, lane, end]]]), min(count, end))
