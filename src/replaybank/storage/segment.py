"""A run of consecutive transitions that owns all the frames it refers to, and so can be freed on its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from replaybank import _saved
from replaybank.codec.log import FrameLog, resized, roomy
from replaybank.codec.machine import copy, equal, kernel
from replaybank.codec.registry import CODECS
from replaybank.storage.base import Geometry
from replaybank.storage.layout import MAX_DEPTH, Layout
from replaybank.storage.piece import Piece
from replaybank.storage.scaling import FLOATS, SCALES

_MAX_FRAMES = 0xFFFF  # in a lane
_OBJECT_BYTES = 3000  # the Python objects around a segment's arrays


@kernel
def _find_new_frames(
    obs: np.ndarray,
    next_obs: np.ndarray,
    sides: int,
    envs: np.ndarray,
    latest: np.ndarray,
    follows: np.ndarray,
    tops: np.ndarray,
    ends: np.ndarray,
    row: int,
    frames: np.ndarray,
    lanes: np.ndarray,
) -> int:
    """Copy out the frames that the log lacks, and give their number; -1 if the lanes are full.

    Repeats are found by comparing bytes with the environment's `latest` observation. They are never inferred
    from `done` flags, which a second `learn()` or an evaluation on the same environment would make untrue.
    """
    size, frame_size = obs.shape[1], frames.shape[1]
    depth, found = size // frame_size, 0
    for i in range(len(envs)):
        env = envs[i]
        at, end, before, before_at = i * size, tops[env], latest, env * size
        if end + 2 * depth > _MAX_FRAMES:
            return -1
        for side in range(sides):
            stack = next_obs if side else obs
            same = equal(before, before_at, stack, at, size)
            if side == 0:
                follows[i] = same
            if end == 0:
                new = depth
            elif same:
                new = 0
            else:
                new = 1 if equal(before, before_at + frame_size, stack, at, size - frame_size) else depth
            copy(frames, found * frame_size, stack, at + size - new * frame_size, new * frame_size)
            for _ in range(new):
                lanes[found] = env
                found += 1
            end += new
            ends[row + i, side] = end
            before, before_at = stack, at
        if ends.shape[1] > sides:
            ends[row + i, sides] = env
        tops[env] = end
        copy(latest, env * size, before, at, size)
    return found


def _state(first: int, layout: Layout, log: FrameLog, ends: np.ndarray) -> _saved.State:
    stack = {"depth": layout.depth, "last_axis": layout.last_axis, "height": log.height, "width": log.width}
    scale = {"scale": SCALES.index(layout.scale)} if layout.scale else {}
    return log.state() | stack | scale | {"first": first, "ends": ends}


class Segment:
    """Transitions `first` to `first + rows`. Each environment has a lane in `log`, which may be empty.

    An observation is the `layout.depth` frames of its lane before number `ends[row, side]`. One more column
    of `ends` gives the lane. Without it, the lane is the transition's number modulo the number of lanes.
    """

    def __init__(self, first: int, layout: Layout, log: FrameLog, ends: np.ndarray, sides: int) -> None:
        self.first, self.layout, self.log, self.ends, self.sides = first, layout, log, ends, sides
        self.rows = len(ends)
        self.is_open = False
        self.instalments: tuple[Unread, ...] = ()  # while it is open: its first rows, as files

    @classmethod
    def opened(cls, first: int, layout: Layout, log: FrameLog, sides: int) -> Segment:
        """A segment to append to, over an empty log."""
        segment = cls(first, layout, log, np.zeros((0, sides + (len(log.counts) > 1)), np.uint16), sides)
        segment.is_open, segment._tops = True, np.zeros(len(log.counts), np.int64)
        return segment

    _tops: np.ndarray  # while it is open, the frames in each lane

    def append(
        self, envs: np.ndarray, stacks: Sequence[np.ndarray], latest: np.ndarray, follows: np.ndarray
    ) -> bool:
        """Add transitions, and update `latest` and `follows`. False means that they did not fit: close it."""
        rows = self.rows + len(envs)
        if rows > len(self.ends):
            self.ends = resized(self.ends, roomy(rows) + 16)
        most = len(envs) * self.sides * self.layout.depth
        frames, lanes = np.empty((most, self.layout.frame_size), np.uint8), np.empty(most, np.int64)
        found = _find_new_frames(
            stacks[0], stacks[-1], self.sides, envs, latest, follows,
            self._tops, self.ends, self.rows, frames, lanes,
        )  # fmt: skip
        if found < 0 or not self.log.append(frames, lanes, found):
            return False
        self.rows = rows
        return True

    def _in_turn(self, start: int, stop: int) -> np.ndarray:
        return np.arange(self.first + start, self.first + stop) % len(self.log.counts)

    def lanes(self, start: int, stop: int) -> np.ndarray:
        """The lane of each of these rows."""
        if self.ends.shape[1] == self.sides:
            return self._in_turn(start, stop)
        return self.ends[start:stop, self.sides].astype(np.int64)

    def closed(self, start: int, stop: int) -> Segment:
        """A read-only copy of these rows, with no spare room and without what only earlier rows need."""
        lanes, needed = self.lanes(start, stop), None
        width = self.sides + (not np.array_equal(lanes, self._in_turn(start, stop)))
        ends = self.ends[start:stop, :width].copy()
        if start:
            needed = np.maximum(self.log.counts - 1, 0)
            np.minimum.at(needed, lanes, ends[:, 0].astype(np.int64) - self.layout.depth)
        log, lost = self.log.closed(needed)
        ends[:, : self.sides] -= lost.astype(np.uint16)[lanes, None]
        return Segment(self.first + start, self.layout, log, ends, self.sides)

    @cached_property
    def piece(self) -> Piece:
        """A closed segment, as it is saved."""
        contents = partial(_state, self.first, self.layout, self.log, self.ends)
        return Piece(contents, {"first": self.first, "rows": self.rows})

    @property
    def is_mapped(self) -> bool:
        """Whether its arrays are a file's."""
        return "piece" in vars(self) and self.piece.path is not None

    def memory(self) -> dict[str, int]:
        if self.is_mapped:
            return {"index": _OBJECT_BYTES}
        parts = self.log.memory()
        parts["index"] += self.ends.nbytes + _OBJECT_BYTES
        return parts

    @classmethod
    def from_state(cls, state: _saved.State, geometry: Geometry) -> Segment:
        depth = _saved.integer(state, "depth", 1, MAX_DEPTH)
        last_axis = _saved.field(state, "last_axis", bool)
        divides = geometry.shape[-1 if last_axis else 0] % depth == 0
        _saved.expect(divides, "a stack does not divide its observation")
        scale = SCALES[_saved.integer(state, "scale", 0, len(SCALES) - 1)] if "scale" in state else None
        _saved.expect(not scale or geometry.dtype in FLOATS, f"observations of {geometry.dtype} have a scale")
        layout = Layout(geometry.shape, geometry.dtype.itemsize, depth, last_axis, scale)
        height, width = (_saved.integer(state, name, 1, layout.frame_size) for name in ("height", "width"))
        _saved.expect(height * width == layout.frame_size, "a frame's size does not match its observation")

        name = _saved.field(state, "codec", str)
        codecs = {codec.NAME: codec for codec in CODECS if codec.suits(height, width)}
        _saved.expect(name in codecs, f"{name!r} is not a codec for these frames")
        log = codecs[name](geometry.n_envs, height, width)
        log.restore(state)

        ends, sides = _saved.array(state, "ends", np.uint16, None, None, written=False), geometry.sides
        _saved.expect(len(ends) and ends.shape[1] in (sides, sides + 1), f"'ends' has the shape {ends.shape}")
        segment = cls(_saved.integer(state, "first", 0, 1 << 61), layout, log, ends, sides)
        lanes = segment.lanes(0, len(ends))
        _saved.expect(lanes.max() < geometry.n_envs, "a transition is in an environment that does not exist")
        order = lanes.argsort(kind="stable")
        rising = ((lanes[order, None] << 16) + ends[order, :sides]).ravel()
        _saved.expect(
            ends[:, 0].min() >= depth
            and (rising[1:] >= rising[:-1]).all()
            and (ends[:, sides - 1] <= log.counts[lanes]).all(),
            "an observation refers to frames that do not exist",
        )
        return segment


@dataclass(frozen=True)
class Unread:
    """A closed segment whose file has not been needed yet."""

    piece: Piece
    first: int
    rows: int
    is_open, instalments = False, ()

    @classmethod
    def of(cls, piece: Piece) -> Unread:
        first, rows = (
            _saved.integer(piece.label, "first", 0, 1 << 61),
            _saved.integer(piece.label, "rows", 1, 1 << 32),
        )
        return cls(piece, first, rows)

    def memory(self) -> dict[str, int]:
        return {"index": _OBJECT_BYTES // 4}

    def read(self, geometry: Geometry) -> Segment:
        state = self.piece.contents()
        try:
            segment = Segment.from_state(state, geometry)
            _saved.expect(
                (segment.first, segment.rows) == (self.first, self.rows), "it holds other transitions"
            )
        except ValueError as error:
            raise ValueError(f"Cannot read {self.piece.path}. {error}") from error
        segment.piece = self.piece
        return segment
