"""Reading a batch of frames from many logs at once."""

from collections.abc import Sequence

import numpy as np

from replaybank.codec import log, packed, tile_decode
from replaybank.codec.log import FrameLog
from replaybank.codec.tile_decode import ALIGNMENT


class Reader:
    """Holds the logs, so that the addresses in its table stay valid. Only the last log may still grow."""

    def __init__(self, logs: Sequence[FrameLog]) -> None:
        self._logs = logs
        self._table = np.array([each.description for each in logs])
        self._newest = logs[-1].description
        self._grids = np.empty((3, self._table[:, log.PLACES].max()), np.uint16)
        tiled = self._table[self._table[:, log.CODEC] == log.TILED]
        self._canvas = np.empty((tiled[:, log.HEIGHT] * tiled[:, log.WIDTH]).max(initial=0), np.uint8)
        self._has_packed = len(tiled) < len(logs)

    def read(self, runs: np.ndarray, size: int) -> tuple[np.ndarray, int, int]:
        """Decode runs of consecutive frames, `size` bytes each, into new memory.

        `runs[item, side]` is (log, lane, the number of the frame after the run). An item has one side or two,
        in the same lane, and frames that they share are decoded once. Log -1 is skipped. Gives `out`, `begin`
        and `stride`: a run is at `out[begin + side * stride + item * size]`.
        """
        if self._newest is not self._logs[-1].description:
            self._table[-1] = self._newest = self._logs[-1].description
        items, sides, _ = runs.shape
        # One allocation for both sides: malloc keeps a freed block of that size for the next batch, but
        # gives two of half the size back to the system, and then every page faults again.
        stride = -(-items * size // ALIGNMENT) * ALIGNMENT
        out = np.empty(sides * stride + ALIGNMENT, np.uint8)
        # Runs from one log go together, so that they share its background and its place in the cache.
        order = runs[:, 0, 0].argsort() if len(self._logs) > 1 else np.arange(items)
        begin = tile_decode.decode(self._table, runs, order, out, size, stride, self._grids, self._canvas)
        if self._has_packed:
            packed.decode(self._logs, self._table, runs, out[begin:], size, stride)
        return out, begin, stride


def read_lane(source: FrameLog, lane: int, count: int) -> np.ndarray:
    """The newest frames of a lane, at most `count`."""
    end, size = int(source.counts[lane]), source.height * source.width
    total = min(count, end) * size
    out, begin, _ = Reader([source]).read(np.array([[[0, lane, end]]]), total)
    return out[begin : begin + total].reshape(-1, size)
