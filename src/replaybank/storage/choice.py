"""Choosing a layout and a codec from the data. A choice affects size and speed, never what is read back."""

from dataclasses import dataclass, field, replace
from math import inf, prod

import numpy as np

from replaybank.codec.log import FrameLog
from replaybank.codec.reader import read_lane
from replaybank.codec.registry import CODECS
from replaybank.storage.layout import Layout

_FASTEST, _FALLBACK = CODECS[0], CODECS[-1]
_WARM_FRAMES, _WARM_BYTES = 64, 256 << 10  # a dictionary short of both says little about what tiles will cost
_TRIAL_FRAMES, _TRIAL_BYTES = 32, 1 << 20


@dataclass(frozen=True)
class Plan:
    layout: Layout
    codec: type[FrameLog]
    in_doubt: bool = field(default=False, compare=False)  # whether the last review went against the codec


def first_plan(layout: Layout) -> Plan:
    return Plan(layout, _FASTEST if _FASTEST.suits(*layout.matrix) else _FALLBACK)


def better_layout(plan: Plan, pairs: list[tuple[np.ndarray, np.ndarray]]) -> Layout:
    """The layout that shares most between each pair of consecutive observations, if it is clearly better."""
    pairs = [(a, b) for a, b in pairs if a.tobytes() != b.tobytes()]
    cost = plan.layout.cost(pairs)
    if plan.layout.depth > 1 and cost == plan.layout.frame_size * len(pairs):
        return plan.layout
    best = min(plan.layout.alternatives(), key=lambda layout: layout.cost(pairs))
    return best if best.cost(pairs) < 0.8 * cost else plan.layout


def _charged(log: FrameLog, bytes_per_frame: float) -> float:
    if isinstance(log, _FASTEST):  # on trial: to come back, it must be about as small as the rest
        return bytes_per_frame + log.frame_size * 3 / 32
    return min(log.cost(bytes_per_frame), log.frame_size if isinstance(log, _FALLBACK) else inf)


def _trial(codec: type[FrameLog], frames: np.ndarray, height: int, width: int) -> float:
    """The cost of a frame. Where frames share, the first half warms the log and the second is measured."""
    warm = len(frames) // 2 if codec.SHARES else 0
    frames = frames if codec.SHARES else frames[-4:]
    log, lanes, rest = codec(1, height, width), np.zeros(len(frames), np.int64), len(frames) - warm
    if not log.append(frames, lanes, warm):
        return inf
    before = log.payload
    fitted = log.append(frames[warm:], lanes, rest)
    return _charged(log, (log.payload - before) / rest) if fitted else inf


def _best_rival(plan: Plan, log: FrameLog, lane: int, cost: float) -> type[FrameLog] | None:
    """The codec that does best on the newest frames of `log`, if it comes in under `cost`."""
    shape = log.height, log.width
    frames = read_lane(log, lane, min(_TRIAL_FRAMES, max(_TRIAL_BYTES // prod(shape), 4)))
    frames = frames[frames.any(axis=1)]
    if len(frames) < (1 if plan.codec is _FASTEST else 4):
        return None
    rivals = [codec for codec in CODECS if codec is not plan.codec and codec.suits(*shape)]
    costs = {codec: _trial(codec, frames, *shape) for codec in rivals}
    return min((codec for codec in rivals if costs[codec] < cost), key=costs.__getitem__, default=None)


def better_codec(plan: Plan, log: FrameLog, lane: int, bytes_per_frame: float) -> Plan:
    """Review the codec of `log`, whose recent frames took `bytes_per_frame`."""
    size = log.height * log.width
    if plan.codec is not _FASTEST:
        rival = _best_rival(plan, log, lane, 0.9 * _charged(log, bytes_per_frame))
        if rival and plan.in_doubt:  # one win may be no more than a camera that stood still
            return Plan(plan.layout, rival)
        return replace(plan, in_doubt=rival is not None)
    warm = log.counts.sum() >= _WARM_FRAMES or log.payload >= _WARM_BYTES
    if bytes_per_frame <= (size // 8 if warm else size):
        return replace(plan, in_doubt=False)
    if bytes_per_frame <= size / 4 and not plan.in_doubt:  # as a busy game is, while a new dictionary fills
        return replace(plan, in_doubt=True)
    return Plan(plan.layout, _best_rival(plan, log, lane, bytes_per_frame) or _FASTEST)
