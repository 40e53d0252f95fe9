"""Reading frames from logs."""

from collections.abc import Sequence

import numpy as np

from replaybank import _core
from replaybank.codec import packed, threads
from replaybank.codec.log import FrameLog

_BYTE = np.dtype(np.uint8)


def new_reader(views: Sequence[_core.LogView], layouts: Sequence[_core.Layout] | None = None) -> _core.Reader:
    """It reads the frames that the logs had when these views were taken, and needs no lock."""
    given = [None] * len(views) if layouts is None else layouts
    return _core.Reader(list(views), list(given), threads.BYTES_PER_THREAD, packed.unpack)


def _read_runs(source: FrameLog, runs: np.ndarray, length: int) -> np.ndarray:
    """The frames of runs in one log, each run of `length` frames."""
    (frames,) = new_reader([source.view]).read((length, source.frame_size), _BYTE, runs, None, 1)
    return frames.reshape(-1, source.frame_size)


def read_frames(source: FrameLog, lanes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """One frame of each of these lanes."""
    return _read_runs(source, np.stack([0 * lanes, lanes, frames + 1], 1)[:, None], 1)


def read_lane(source: FrameLog, lane: int, count: int) -> np.ndarray:
    """The newest frames of a lane, at most `count`."""
    end = int(source.counts[lane])
    return _read_runs(source, np.array([[[0, lane, end]]]), min(count, end))
