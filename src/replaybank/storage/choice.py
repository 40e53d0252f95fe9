"""Choosing a layout and a codec from the data. A choice affects size and speed, never what is read back."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cache
from math import inf

import numpy as np
import zstandard

from replaybank.codec.log import FrameLog
from replaybank.codec.reader import read_frames, read_lane
from replaybank.codec.registry import CODECS
from replaybank.storage.layout import Layout

_TRIAL_FRAMES = 32
_TRIAL_BYTES = 1 << 20
_SPREAD_FRAMES = 8
_SPREAD_OVER = 256
_STRIPS_BYTES = 128 << 10
_STRIP_ROWS = 16
_WORTH_CHANGING = 0.9  # of the cost of the codec in use
_ALIKE = 0.6  # the least ratio between two levels of data that is alike
_MOST_REST = 16  # reviews between two trials, while the data stays alike


@dataclass(frozen=True)
class Plan:
    """A layout and a codec. The other fields say when other codecs are next tried."""

    layout: Layout
    codec: type[FrameLog]
    in_doubt: bool = field(default=False, compare=False)  # whether the last trial went against the codec
    level: float = field(default=0, compare=False)  # how hard the frames were to compress at that trial
    rest: int = field(default=0, compare=False)  # the reviews to skip after it
    rested: int = field(default=0, compare=False)

    def new_log(self, lanes: int) -> FrameLog:
        return self.codec(lanes, *self.layout.matrix, pixels=self.layout.pixels)


def _empty_logs(layout: Layout, lanes: int) -> list[FrameLog]:
    return [Plan(layout, codec).new_log(lanes) for codec in CODECS if codec.suits(*layout.matrix)]


@cache
def _least_costs(layout: Layout) -> list[tuple[type[FrameLog], float]]:
    return [(type(log), log.cost(0)) for log in _empty_logs(layout, 1)]


def _candidates(layout: Layout, barred: Container[type[FrameLog]]) -> list[tuple[type[FrameLog], float]]:
    """The last codec takes any frames, so it is never barred."""
    return [
        (codec, least) for codec, least in _least_costs(layout) if codec is CODECS[-1] or codec not in barred
    ]


def first_plan(layout: Layout, barred: Container[type[FrameLog]]) -> Plan:
    """The codec that is charged least for frames of this kind."""
    return Plan(layout, min(_candidates(layout, barred), key=lambda pair: pair[1])[0])


def better_layout(layout: Layout, pairs: list[tuple[np.ndarray, np.ndarray]]) -> Layout:
    """The layout that shares most between each pair of consecutive observations, if it is clearly better."""
    pairs = [(a, b) for a, b in pairs if a.tobytes() != b.tobytes()]
    cost = layout.cost(pairs)
    if layout.depth > 1 and cost == layout.frame_size * len(pairs):
        return layout
    best = min(layout.alternatives(), key=lambda other: other.cost(pairs))
    return best if best.cost(pairs) < 0.8 * cost else layout


def _newest_frames(log: FrameLog, lane: int) -> list[np.ndarray]:
    """Frames for a trial that are not all zeros: from one lane, and from the next ones if it has too few."""
    films: list[np.ndarray] = []
    wanted = min(_TRIAL_FRAMES, max(_TRIAL_BYTES // log.frame_size, 4))
    for each in range(lane, lane + min(len(log.counts), wanted)):
        frames = read_lane(log, each % len(log.counts), wanted)
        if len(frames := frames[frames.any(axis=1)]) > 1:
            films.append(frames)
        if sum(map(len, films)) >= wanted // 2:
            break
    return films


def _spread_frames(log: FrameLog) -> np.ndarray:
    """A few frames from all over the recent past, for codecs that take each frame on its own."""
    used = np.flatnonzero(log.counts)
    turns = min(_SPREAD_FRAMES, max(_TRIAL_BYTES // log.frame_size, 2))
    lanes = used[np.arange(turns) * len(used) // turns]
    spans = np.minimum(log.counts[lanes], max(_SPREAD_OVER // len(used), turns))
    frames = read_frames(log, lanes, log.counts[lanes] - 1 - np.arange(turns) * spans // turns)
    return frames[frames.any(axis=1)]


def _strips(layout: Layout) -> np.ndarray:
    """The rows of a frame to try codecs on. Of a large one, a trial of all would hold up its `add`."""
    height, width = layout.matrix
    planes = 3 if layout.pixels.planar else 1
    if layout.frame_size <= 2 * _STRIPS_BYTES:
        return np.arange(height)
    count = max(_STRIPS_BYTES // (planes * _STRIP_ROWS * width), 1)
    rows = height // planes
    tops = rows * (2 * np.arange(count) + 1) // (2 * count) // _STRIP_ROWS * _STRIP_ROWS
    chosen = np.unique(np.minimum(tops[:, None] + np.arange(_STRIP_ROWS), rows - 1))
    return (rows * np.arange(planes)[:, None] + chosen).ravel()


def _trial(plan: Plan, films: list[np.ndarray]) -> tuple[FrameLog, float]:
    """A log, and the bytes of a whole frame. The first half of each film warms it; the second is measured."""
    height, width = plan.layout.matrix
    rows = _strips(plan.layout)
    log = plan.codec(len(films), len(rows), width, pixels=plan.layout.pixels)
    if len(rows) < height:
        films = [film.reshape(-1, height, width).take(rows, 1).reshape(len(film), -1) for film in films]
    halves = [(film[: len(film) // 2], film[len(film) // 2 :]) for film in films]
    for parts in zip(*halves, strict=True) if log.SHARES else [(films[0][-_SPREAD_FRAMES:],)]:
        before = log.amortized_bytes
        lanes = np.arange(len(parts)).repeat([len(part) for part in parts])
        if not log.append(np.concatenate(parts), lanes):
            return log, inf
    return log, (log.amortized_bytes - before) / len(lanes) * (height / len(rows))


def _level(log: FrameLog, lane: int, bytes_per_frame: float) -> float:
    """A number that changes when the data does. Frames that are stored as they are need a quick probe."""
    if bytes_per_frame < log.frame_size:
        return bytes_per_frame
    return len(zstandard.compress(np.diff(read_lane(log, lane, 2).ravel()).data, 1)) / 2


def _goal(log: FrameLog, bytes_per_frame: float) -> float:
    """The cost that another codec must beat. Raw frames beat any that is above their size."""
    cost = log.cost(bytes_per_frame)
    return max(_WORTH_CHANGING * cost, log.frame_size + 1 if cost > log.frame_size else 0)


def rivals(
    plan: Plan, log: FrameLog, bytes_per_frame: float, barred: Container[type[FrameLog]]
) -> list[type[FrameLog]]:
    """The codecs that could replace that of `log`, whose recent frames took `bytes_per_frame`."""
    goal = _goal(log, bytes_per_frame)
    return [
        codec for codec, least in _candidates(plan.layout, barred) if codec is not plan.codec and least < goal
    ]


def better_codec(
    plan: Plan, log: FrameLog, lane: int, bytes_per_frame: float, barred: Container[type[FrameLog]]
) -> Plan:
    """Try the `rivals` on the newest frames of a lane."""
    goal = _goal(log, bytes_per_frame)
    others = rivals(plan, log, bytes_per_frame, barred)
    is_urgent = bytes_per_frame > log.frame_size / 2
    if not others or (log.counts.sum() < _TRIAL_FRAMES and not is_urgent):  # a few frames prove little
        return replace(plan, in_doubt=False)
    level = _level(log, lane, bytes_per_frame)
    alike = _ALIKE * plan.level < level < plan.level / _ALIKE
    if alike and plan.rested < plan.rest:
        return replace(plan, rested=plan.rested + 1)
    if not (films := _newest_frames(log, lane)):
        return plan

    # The newest frames may be easier than most, as when a camera stands still. Rivals pay the difference.
    handicap = max(bytes_per_frame - _trial(plan, films)[1], 0)
    costs = {}
    spread = _spread_frames(log) if any(not codec.SHARES for codec in others) else np.empty(0)
    for codec in others:
        is_spread = not codec.SHARES and len(spread) > 0
        tried, size = _trial(Plan(plan.layout, codec), [spread] if is_spread else films)
        share = tried.frame_size / log.frame_size
        costs[codec] = tried.cost((size + handicap * (not is_spread)) * share) / share
    best = min(costs, key=costs.__getitem__)
    if costs[best] >= goal:
        return Plan(plan.layout, plan.codec, level=level, rest=min(2 * plan.rest + 1, _MOST_REST) * alike)
    if plan.in_doubt or is_urgent:
        return Plan(plan.layout, best)
    return Plan(plan.layout, plan.codec, in_doubt=True)
