"""Reading a batch of frames from many logs at once, on one thread or several."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from replaybank.codec.log import FrameLog
from replaybank.codec.table import ALIGNMENT, CODEC, HEIGHT, WIDTH, Request, View
from replaybank.codec.threads import in_parts


class _Table(NamedTuple):
    rows: np.ndarray
    codecs: tuple[type[FrameLog], ...]
    newest: np.ndarray  # the row that the last log gave, which is a new object whenever its arrays move
    frame_sizes: tuple[int, int]  # the least and the greatest


def _with_row(rows: np.ndarray, number: int, row: np.ndarray) -> None:
    rows[number, CODEC + 1 : len(row)] = row[CODEC + 1 :]


def _tabulate(logs: Sequence[FrameLog]) -> _Table:
    codecs, described = tuple(dict.fromkeys(map(type, logs))), [log.view.row for log in logs]
    rows = np.zeros((len(logs), max(map(len, described))), np.int64)
    rows[:, CODEC] = [codecs.index(type(log)) for log in logs]
    for number, row in enumerate(described):
        _with_row(rows, number, row)
    sizes = rows[:, HEIGHT] * rows[:, WIDTH]
    return _Table(rows, codecs, described[-1], (int(sizes.min()), int(sizes.max())))


class Reader:
    """Reads from a fixed list of logs, of which only the last may still grow.

    Call `current` under the lock that guards `append`. The reader that it gives needs no lock.
    """

    __slots__ = ("_logs", "_pinned", "_table")

    def __init__(self, logs: Sequence[FrameLog]) -> None:
        self._logs = tuple(logs)
        self._table = _tabulate(self._logs)
        self._pinned: View | None = None

    def current(self) -> "Reader":
        """A reader of the frames written so far. It keeps their memory alive through later appends."""
        view, table = self._logs[-1].view, self._table
        if view.row is not table.newest:
            table = table._replace(rows=table.rows.copy(), newest=view.row)
            _with_row(table.rows, -1, view.row)
            if self._pinned is None:
                self._table = table
        reader = Reader.__new__(Reader)
        reader._logs, reader._table, reader._pinned = self._logs, table, view
        return reader

    def read(
        self, runs: np.ndarray, size: int, order: np.ndarray | None = None, threads: int = 1
    ) -> tuple[np.ndarray, int, int]:
        """Decode runs of consecutive frames, `size` bytes each, into new memory.

        `runs[item, side]` is (log, lane, the number of the frame after the run). An item has one side or two,
        in the same lane, and frames that they share are decoded once. Log -1 is skipped. Gives `out`, `begin`
        and `stride`: a run is at `out[begin + side * stride + item * size]`. The items are taken in `order`,
        which is fastest when it brings together frames that look alike. A large batch is split over up to
        `threads` threads.
        """
        if self._pinned is None:
            return self.current().read(runs, size, order, threads)
        items, sides, _ = runs.shape
        # One allocation for both sides: malloc keeps a freed block of that size for the next batch, but
        # gives two of half the size back to the system, and then every page faults again.
        stride = -(-items * size // ALIGNMENT) * ALIGNMENT
        out = np.empty(sides * stride + ALIGNMENT, np.uint8)
        begin = -ctypes.addressof(ctypes.c_char.from_buffer(out.data)) % ALIGNMENT  # quicker than out.ctypes
        order = np.arange(items) if order is None else order

        in_parts(partial(self._decode, runs, out[begin:], size, stride), order, sides * size, threads)
        return out, begin, stride

    def _decode(self, runs: np.ndarray, out: np.ndarray, size: int, stride: int, part: np.ndarray) -> None:
        rows, codecs, _, frame_sizes = self._table  # `self` keeps the arrays alive while a thread works
        for number, codec in enumerate(codecs):
            codec.decode(Request(rows, number, runs, part, out, size, stride), frame_sizes)


def read_lane(source: FrameLog, lane: int, count: int) -> np.ndarray:
    """The newest frames of a lane, at most `count`."""
    end, size = int(source.counts[lane]), source.height * source.width
    total = min(count, end) * size
    out, begin, _ = Reader([source]).read(np.array([[[0, lane, end]]]), total)
    return out[begin : begin + total].reshape(-1, size)
