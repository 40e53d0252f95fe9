"""Reading a batch of frames from many logs at once."""

from collections.abc import Sequence

import numpy as np

from replaybank.codec import log, packed, rice_frames, tile_decode
from replaybank.codec.log import FrameLog
from replaybank.codec.tile_decode import ALIGNMENT, GRID_STEP


class Reader:
    """Holds the logs, so that the addresses in its table stay valid. Only the last log may still grow."""

    def __init__(self, logs: Sequence[FrameLog]) -> None:
        self._logs = logs
        self._table = np.array([each.description for each in logs])
        self._newest = logs[-1].description
        self._grids = np.zeros((3, -(-self._table[:, log.PLACES].max() // GRID_STEP) * GRID_STEP), np.uint16)
        codecs, sizes = self._table[:, log.CODEC], self._table[:, log.HEIGHT] * self._table[:, log.WIDTH]
        self._canvas = np.empty(sizes[codecs == log.TILED].max(initial=0), np.uint8)
        self._work = rice_frames.workspace(sizes[codecs == log.RICE].max()) if log.RICE in codecs else None
        self._has_packed = log.PACKED in codecs

    def read(
        self, runs: np.ndarray, size: int, order: np.ndarray | None = None
    ) -> tuple[np.ndarray, int, int]:
        """Decode runs of consecutive frames, `size` bytes each, into new memory.

        `runs[item, side]` is (log, lane, the number of the frame after the run). An item has one side or two,
        in the same lane, and frames that they share are decoded once. Log -1 is skipped. Gives `out`, `begin`
        and `stride`: a run is at `out[begin + side * stride + item * size]`. The items are taken in `order`,
        which is fastest when it brings together frames that look alike.
        """
        if self._newest is not self._logs[-1].description:
            self._table[-1] = self._newest = self._logs[-1].description
        items, sides, _ = runs.shape
        # One allocation for both sides: malloc keeps a freed block of that size for the next batch, but
        # gives two of half the size back to the system, and then every page faults again.
        stride = -(-items * size // ALIGNMENT) * ALIGNMENT
        out = np.empty(sides * stride + ALIGNMENT, np.uint8)
        order = np.arange(items) if order is None else order
        begin = tile_decode.decode(self._table, runs, order, out, size, stride, self._grids, self._canvas)
        if self._work is not None:
            rice_frames.decode(self._table, runs, out[begin:], size, stride, self._work)
        if self._has_packed:
            packed.decode(self._logs, self._table, runs, out[begin:], size, stride)
        return out, begin, stride


def read_lane(source: FrameLog, lane: int, count: int) -> np.ndarray:
    """The newest frames of a lane, at most `count`."""
    end, size = int(source.counts[lane]), source.height * source.width
    total = min(count, end) * size
    out, begin, _ = Reader([source]).read(np.array([[[0, lane, end]]]), total)
    return out[begin : begin + total].reshape(-1, size)
