"""A run of consecutive rows that owns all the frames it refers to, and so can be freed on its own."""

from typing import Self

import numpy as np

from replaybank import _saved
from replaybank.codec.log import FrameLog, resized, roomy
from replaybank.codec.machine import copy, equal, kernel
from replaybank.storage.base import Ring
from replaybank.storage.choice import CODECS
from replaybank.storage.layout import MAX_DEPTH, Layout

_MAX_FRAMES = 0xFFFF  # in a lane
_OBJECT_BYTES = 3000  # the Python objects around a segment's arrays


@kernel
def _find_new_frames(
    obs: np.ndarray,
    next_obs: np.ndarray,
    latest: np.ndarray,
    follows: np.ndarray,
    counts: np.ndarray,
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
    for env in range(len(obs)):
        at, end, before = env * size, counts[env], latest
        if end + 2 * depth > _MAX_FRAMES:
            return -1
        for side in range(ends.shape[2]):
            stack = next_obs if side else obs
            same = equal(before, at, stack, at, size)
            if side == 0:
                follows[env] = same
            if end == 0:
                new = depth
            elif same:
                new = 0
            else:
                new = 1 if equal(before, at + frame_size, stack, at, size - frame_size) else depth
            copy(frames, found * frame_size, stack, at + size - new * frame_size, new * frame_size)
            for _ in range(new):
                lanes[found] = env
                found += 1
            end += new
            ends[row, env, side] = end
            before = stack
        copy(latest, at, before, at, size)
    return found


class Segment:
    """Rows `first` to `first + rows`. Each environment has a lane in `log`.

    An observation is the `layout.depth` frames of its lane before number `ends[row, env, side]`.
    """

    def __init__(self, first: int, layout: Layout, log: FrameLog, ends: np.ndarray) -> None:
        self.first, self.layout, self.log, self.ends = first, layout, log, ends
        self.rows = len(ends)

    def append(self, stacks: list[np.ndarray], latest: np.ndarray, follows: np.ndarray) -> bool:
        """Add a row, and update `latest` and `follows`. False means that it did not fit."""
        if self.rows == len(self.ends):
            self.ends = resized(self.ends, roomy(self.rows) + 16)
        most = len(latest) * len(stacks) * self.layout.depth
        frames, lanes = np.empty((most, self.layout.frame_size), np.uint8), np.empty(most, np.int64)
        found = _find_new_frames(
            stacks[0], stacks[-1], latest, follows, self.log.counts, self.ends, self.rows, frames, lanes
        )
        if found < 0 or not self.log.append(frames, lanes, found):
            return False
        self.rows += 1
        return True

    def closed(self, dead: int = 0) -> Self:
        """A read-only copy with no spare room, less its first `dead` rows and all that only they need."""
        log, lost = self.log.closed(
            self.ends[dead, :, 0].astype(np.int64) - self.layout.depth if dead else None
        )
        ends = self.ends[dead : self.rows] - lost.astype(np.uint16)[:, None]
        return type(self)(self.first + dead, self.layout, log, ends)

    def memory(self) -> dict[str, int]:
        parts = self.log.memory()
        parts["index"] += self.ends.nbytes + _OBJECT_BYTES
        return parts

    def state(self) -> _saved.State:
        height, width = self.layout.matrix
        stack = {
            "depth": self.layout.depth,
            "last_axis": self.layout.last_axis,
            "height": height,
            "width": width,
        }
        return self.log.state() | stack | {"first": self.first, "ends": self.ends}

    @classmethod
    def from_state(cls, state: _saved.State, ring: Ring) -> Self:
        depth, last_axis = (
            _saved.integer(state, "depth", 1, MAX_DEPTH),
            _saved.field(state, "last_axis", bool),
        )
        _saved.expect(
            ring.shape[-1 if last_axis else 0] % depth == 0, "a stack does not divide its observation"
        )
        layout = Layout(ring.shape, ring.dtype.itemsize, depth, last_axis)
        height, width = (_saved.integer(state, name, 1, layout.frame_size) for name in ("height", "width"))
        _saved.expect(height * width == layout.frame_size, "a frame's size does not match its observation")
        ends = _saved.array(state, "ends", np.uint16, None, ring.n_envs, ring.sides)

        name = _saved.field(state, "codec", str)
        codecs = {codec.NAME: codec for codec in CODECS if codec.suits(height, width)}
        _saved.expect(name in codecs, f"{name!r} is not a codec for these frames")
        log = codecs[name](ring.n_envs, height, width)
        log.restore(state)

        in_order = ends.transpose(1, 0, 2).reshape(ring.n_envs, -1)
        _saved.expect(
            len(ends)
            and (in_order[:, 0] >= depth).all()
            and (in_order[:, 1:] >= in_order[:, :-1]).all()
            and (in_order[:, -1] <= log.counts).all(),
            "an observation refers to frames that do not exist",
        )
        return cls(_saved.integer(state, "first", 0, 1 << 62), layout, log, ends)
