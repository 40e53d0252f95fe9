"""The log for frames that do not compress: each record is the frame itself."""

import numpy as np

from replaybank import _saved
from replaybank.codec.machine import copy, kernel
from replaybank.codec.records import RecordLog, record_of
from replaybank.codec.table import CODEC, HEIGHT, WIDTH, Request


@kernel
def _decode(
    table: np.ndarray,
    codec: int,
    runs: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    size: int,
    stride: int,
) -> None:
    for item in order:
        for side in range(runs.shape[1]):
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            if number >= 0 and table[number, CODEC] == codec:
                frame_size = table[number, HEIGHT] * table[number, WIDTH]
                for back in range(1, size // frame_size + 1):
                    at = side * stride + (item + 1) * size - back * frame_size
                    copy(out, at, record_of(table[number], lane, end - back), 0, frame_size)


class RawLog(RecordLog):
    NAME = "raw"
    SHARES = False

    def cost(self, bytes_per_frame: float) -> float:
        return self.frame_size

    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        for number, lane in enumerate(lanes[:count].tolist()):
            self._write(lane, frames[number])
        return True

    @staticmethod
    def decode(request: Request, frame_sizes: tuple[int, int]) -> None:
        _decode(*request)

    def _check(self, state: _saved.State) -> None:
        super()._check(state)
        _saved.expect((self._sizes() == self.frame_size).all(), "a record is not as long as its frame")
