"""Reading a batch of frames from many logs at once."""

from collections.abc import Sequence

import numpy as np

from replaybank.codec import log, packed, tile_decode
from replaybank.codec.log import FrameLog

_ALIGNMENT = 64  # as torch aligns its tensors; the rounding of some BLAS routines depends on it


class Reader:
    """Holds the logs, so that the addresses in its table stay valid. Only the last log may still grow."""

    def __init__(self, logs: Sequence[FrameLog]) -> None:
        self._logs = logs
        self._table = np.array([each.description for each in logs])
        self._newest = logs[-1].description
        self._grid = np.empty(self._table[:, log.PLACES].max(), np.uint16)
        self._codecs = set(self._table[:, log.CODEC].tolist())

    def read(self, runs: np.ndarray, size: int) -> list[np.ndarray]:
        """Decode runs of consecutive frames, `size` bytes each, into new memory.

        `runs[item, side]` is (log, lane, the number of the frame after the run). An item has one side or two,
        in the same lane, and frames that they share are decoded once. Log -1 is skipped. The result has
        one `(items, size)` array for each side.
        """
        if self._newest is not self._logs[-1].description:
            self._table[-1] = self._newest = self._logs[-1].description
        items, sides, _ = runs.shape
        # One allocation for both sides: malloc keeps a freed block of that size for the next batch, but
        # gives two of half the size back to the system, and then every page faults again.
        stride = -(-items * size // _ALIGNMENT) * _ALIGNMENT
        out = np.empty(sides * stride + _ALIGNMENT, np.uint8)
        out = out[-out.ctypes.data % _ALIGNMENT :]
        if log.TILED in self._codecs:
            tile_decode.decode(self._table, runs, out, size, stride, self._grid)
        if log.PACKED in self._codecs:
            packed.decode(self._logs, self._table, runs, out, size, stride)
        return [
            out[side * stride : side * stride + items * size].reshape(items, size) for side in range(sides)
        ]


def read_lane(source: FrameLog, lane: int, count: int) -> np.ndarray:
    """The newest frames of a lane, at most `count`."""
    end, size = int(source.counts[lane]), source.height * source.width
    return Reader([source]).read(np.array([[[0, lane, end]]]), min(count, end) * size)[0].reshape(-1, size)
