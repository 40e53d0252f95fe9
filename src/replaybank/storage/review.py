"""When a compressed store checks its layout and codec against its data, and what it decides."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from replaybank._core import as_bytes
from replaybank.codec.log import FrameLog
from replaybank.codec.packed import PackedLog
from replaybank.storage import choice
from replaybank.storage.base import Geometry
from replaybank.storage.choice import Plan
from replaybank.storage.layout import Layout
from replaybank.storage.open_segment import OpenSegment
from replaybank.storage.scaling import FLOATS, find_scale
from replaybank.storage.segment import Track
from replaybank.storage.segments import Segments

_PERIOD = 256  # transitions between reviews
_LOOK_BACK = 4  # steps of one environment
# A log must hold so many. Each segment starts with whole stacks, so shorter ones share little.
_FEWEST_STEPS = 8


class Review:
    """Owns the plan: the layout and codec of the next segment. `zstd_level` forces zstd."""

    def __init__(self, geometry: Geometry, zstd_level: int | None) -> None:
        self._geometry = geometry
        self._zstd_level = zstd_level
        self._period = max(_PERIOD, 8 * geometry.n_envs)
        self._turn = 0
        self._seen = -1, 0, 0, 0  # a segment's `first`, and its bytes, frames and rows at its last review
        self._may_scale = geometry.dtype in FLOATS
        self._unscaled_until = self._unscaled_for = 0  # counted in transitions
        self._barred: set[type[FrameLog]] = set()  # codecs whose logs filled too soon
        self._avoided: set[type[FrameLog]] = set()  # and those that stay barred
        self._barred_until = 0
        self._barred_for = 4 * self._period
        self._has_begun = False
        self.plan = self._first_plan(Layout(geometry.shape, geometry.dtype.itemsize))
        self.restart(0)

    def _first_plan(self, layout: Layout) -> Plan:
        return (
            choice.first_plan(layout, self._barred) if self._zstd_level is None else Plan(layout, PackedLog)
        )

    def restart(self, count: int) -> None:
        """A new plan is reviewed after 1, 2, 4, ... steps, and then once a period."""
        self._since = count
        self.due = count + self._geometry.n_envs

    def begin(self, count: int, sides: Sequence[np.ndarray]) -> None:
        """Before the first step that this store takes: learn what that step shows."""
        if not self._has_begun:
            layout = self._better_layout(count, [as_bytes(np.asarray(side[:1])) for side in sides])
            self.plan = self.plan if layout == self.plan.layout else self._first_plan(layout)
            self._has_begun = True

    def log_maker(self) -> Callable[[int], FrameLog]:
        """What makes an empty log of so many lanes under today's plan."""
        plan = self.plan
        level = self._zstd_level
        return plan.new_log if level is None else lambda lanes: PackedLog(lanes, *plan.layout.matrix, level)

    def note_full(self, segment: OpenSegment) -> None:
        """If its log filled within a few steps, bar that codec: each time, for twice as long."""
        if segment.rows < _FEWEST_STEPS * self._geometry.n_envs:
            count = segment.first + segment.rows
            self._barred.add(self.plan.codec)
            self._barred_until = count + self._barred_for
            self._barred_for = 2 * self._barred_for
            self.plan = self._first_plan(self.plan.layout)
            self.restart(count)

    def avoid(self, codec: type[FrameLog]) -> None:
        """Choose this codec no more, unless it was asked for. The next review acts on that."""
        if codec not in self._avoided:
            self._avoided = self._avoided | {codec}

    def drop_scale(self, count: int) -> None:
        """A float was not on the scale. Each time, wait twice as long before trying one again."""
        self.plan = self._first_plan(replace(self.plan.layout, scale=None))
        self._unscaled_until = count + self._unscaled_for
        self._unscaled_for = max(2 * self._unscaled_for, self._period)
        self.restart(count)

    def resume(self, track: Track) -> None:
        """Go on as this saved track did."""
        layout = track.layout
        codec = type(track.log)
        usable = self._zstd_level is None and codec.suits(*layout.matrix)
        self.plan = Plan(layout, codec) if usable else self._first_plan(layout)

    def _better_layout(self, count: int, sides: list[np.ndarray]) -> Layout:
        """Given the bytes of some consecutive observations of one environment, and perhaps the next ones."""
        pairs = zip(*sides, strict=True) if len(sides) == 2 else pairwise(sides[0])
        layout = choice.better_layout(self.plan.layout, list(pairs))
        if self._may_scale and not layout.scale and count >= self._unscaled_until:
            return replace(layout, scale=find_scale(np.concatenate(sides), layout.itemsize))
        return layout

    def changes_plan(self, segment: OpenSegment, layout_only: bool = False) -> bool:
        """Check the plan against the newest steps of one environment in the open segment."""
        geometry = self._geometry
        count = segment.first + segment.rows
        if not (segment.rows and segment.encoded):
            return False
        self.due = count + min(count - self._since, self._period)
        self._turn = self._turn + 1
        self._barred = self._avoided | (self._barred if count < self._barred_until else set())
        if self.plan.codec in self._avoided and self._zstd_level is None:
            self.plan = self._first_plan(self.plan.layout)
            self._seen = (-1, 0, 0, 0)
            self.restart(count)
            return True
        before = self._seen if self._seen[0] == segment.first else (0, 0, 0, 0)
        logs = [segment.tracks[number].log for number in segment.encoded]
        old = self.plan
        amortized_bytes = sum([each.amortized_bytes for each in logs])
        frames = sum([int(each.counts.sum()) for each in logs])
        self._seen = segment.first, amortized_bytes, frames, segment.rows
        new_bytes = amortized_bytes - before[1]
        new_frames = frames - before[2]
        # A stack that slides by about a frame a step cannot be bettered, unless its floats have a scale.
        is_settled = (
            old.layout.depth > 1
            and len(logs) == len(segment.tracks)
            and 0.9 < new_frames / max(segment.rows - before[3], 1) < 1.2
            and not (self._may_scale and not old.layout.scale)
        )
        is_tried = self._zstd_level is None and new_frames > 0 and not layout_only
        if is_settled and not (
            is_tried and choice.rivals(old, logs[0], new_bytes / new_frames, self._barred)
        ):
            self.plan = replace(old, in_doubt=False) if old.in_doubt else old
            return False

        rows = np.arange(max(segment.rows - _LOOK_BACK * geometry.n_envs, 0), segment.rows)
        lanes = segment.lanes(rows)
        owners = segment.track_numbers(rows)
        if not len(own := np.flatnonzero((owners[:, None] == segment.encoded).any(axis=1))):
            return False
        chosen = own[self._turn % len(own)]
        lane = int(lanes[chosen])
        log = segment.tracks[owners[chosen]].log
        numbers = segment.first + rows[(lanes == lane) & (owners == owners[chosen])][-_LOOK_BACK:]
        found = Segments(geometry, (segment,), segment.shown()).decoded(numbers)
        layout = self._better_layout(count, [as_bytes(side) for side in found])
        if layout != old.layout:
            self.plan = self._first_plan(layout)
        elif is_tried:
            self.plan = choice.better_codec(old, log, lane, new_bytes / new_frames, self._barred)
        if self.plan != old:
            self._seen = -1, 0, 0, 0
            self.restart(count)
        return self.plan != old
