"""Choosing a layout and a codec from the data. A choice affects size and speed, never what is read back."""

from dataclasses import dataclass, field, replace

import numpy as np

from replaybank.codec import packed, tile_format
from replaybank.codec.log import FrameLog
from replaybank.codec.reader import read_lane
from replaybank.codec.tiles import TileLog
from replaybank.storage.layout import Layout

_WARM_FRAMES, _WARM_BYTES = 64, 256 << 10  # a dictionary short of both says little about what tiles will cost
_TRIAL_FRAMES, _TRIAL_BYTES = 32, 1 << 20


@dataclass(frozen=True)
class Plan:
    layout: Layout
    tiled: bool
    trials_won: int = field(default=0, compare=False)  # by tiles, in a row


def better_layout(plan: Plan, pairs: list[tuple[np.ndarray, np.ndarray]]) -> Layout:
    """The layout that shares most between each pair of consecutive observations, if it is clearly better."""
    pairs = [(a, b) for a, b in pairs if a.tobytes() != b.tobytes()]
    cost = plan.layout.cost(pairs)
    if plan.layout.depth > 1 and cost == plan.layout.frame_size * len(pairs):
        return plan.layout
    best = min(plan.layout.alternatives(), key=lambda layout: layout.cost(pairs))
    return best if best.cost(pairs) < 0.8 * cost else plan.layout


def _packed_cost(frames: np.ndarray, width: int) -> float:
    size, code = frames.shape[1], packed.best_filter(frames[-1], width)
    sizes = np.array([len(packed.pack(frame, width, code)) for frame in frames])
    return float(np.minimum(sizes + packed.unpacking_charge(size), size).mean())


def _tiles_lose(log: FrameLog, lane: int, bytes_per_frame: float) -> bool:
    size = log.height * log.width
    if bytes_per_frame <= packed.unpacking_charge(size):
        return False
    if log.counts.sum() < _WARM_FRAMES and log.payload < _WARM_BYTES:
        return bytes_per_frame > size
    return bytes_per_frame > _packed_cost(read_lane(log, lane, 4), log.width)


def _tiles_win(log: FrameLog, lane: int) -> bool:
    """Tile the newest frames on trial. The first half warms the dictionary, and the second is measured."""
    frames = read_lane(log, lane, min(_TRIAL_FRAMES, max(_TRIAL_BYTES // (log.height * log.width), 4)))
    frames = frames[frames.any(axis=1)]
    half, trial, lanes = len(frames) // 2, TileLog(1, log.height, log.width), np.zeros(len(frames), np.int64)
    if half < 2 or not trial.append(frames, lanes, half):
        return False
    warm, rest = trial.payload, frames[half:]
    if not trial.append(rest, lanes, len(rest)):
        return False
    return (trial.payload - warm) / len(rest) < 0.8 * _packed_cost(rest[-4:], log.width)


def better_codec(plan: Plan, log: FrameLog, lane: int, bytes_per_frame: float) -> Plan:
    """Review the codec of `log`, whose recent frames took `bytes_per_frame`."""
    if plan.tiled:
        return replace(plan, tiled=not _tiles_lose(log, lane, bytes_per_frame))
    won = plan.trials_won + 1 if tile_format.can_tile(*plan.layout.matrix) and _tiles_win(log, lane) else 0
    # One win may be no more than a camera that stood still.
    return Plan(plan.layout, tiled=True) if won > 1 else replace(plan, trials_won=won)
