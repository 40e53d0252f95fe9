"""Where a run's frames come from and go, in the logs whose frames are one record each.

`Reader.read` explains the arguments.
"""

import numpy as np

from replaybank.codec import log
from replaybank.codec.machine import array_at, inline

UNSHARED = -1


@inline
def span(about: np.ndarray, lane: int, frame: int) -> tuple[int, int]:
    """Where a frame's record begins and ends in its log's data."""
    index = array_at(about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH], about[log.INDEX_WIDTH], np.uint32)
    start = array_at(about[log.STARTS], about[log.LANES], np.int64)[lane]
    return start + index[frame], start + index[frame + 1]


@inline
def targets(
    runs: np.ndarray, item: int, side: int, frame: int, frame_size: int, size: int, stride: int
) -> tuple[int, int]:
    """A frame's place in the output, and the place where the first side has it already, or UNSHARED."""
    behind, end = (runs[item, 0, 2] - frame) * frame_size, (item + 1) * size
    shared = side > 0 and runs[item, 0, 0] == runs[item, side, 0] and 0 < behind <= size
    at = side * stride + end - (runs[item, side, 2] - frame) * frame_size
    return at, end - behind if shared else UNSHARED
