"""When a compressed store checks its layout and codec against its data, and what it decides."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from replaybank.codec.log import FrameLog
from replaybank.codec.packed import PackedLog
from replaybank.storage import choice
from replaybank.storage.base import Geometry, Store
from replaybank.storage.choice import Plan
from replaybank.storage.layout import Layout, as_bytes
from replaybank.storage.scaling import FLOATS, SCALES, find_scale, values_of
from replaybank.storage.segment import Segment

_PERIOD = 256  # transitions between reviews
_LOOK_BACK = 4  # steps of one environment
_FEWEST_STEPS = (
    8  # that a log must hold. Each segment starts with whole stacks, so shorter ones share little.
)


class Review:
    """Owns the plan: the layout and codec of the next segment. `zstd_level` forces zstd."""

    def __init__(self, geometry: Geometry, zstd_level: int | None) -> None:
        self._geometry, self._zstd_level = geometry, zstd_level
        self._period = max(_PERIOD, 8 * geometry.n_envs)
        self._turn = 0
        self._seen = (-1, 0, 0)  # a segment's `first`, and its outlay and frames when it was last reviewed
        self._may_scale = geometry.dtype in FLOATS
        self._unscaled_until = self._unscaled_for = 0  # counted in transitions
        self._barred: set[type[FrameLog]] = set()  # codecs whose logs filled too soon
        self._barred_until, self._barred_for = 0, 4 * self._period
        self._has_begun = False
        self.plan = self._first_plan(Layout(geometry.shape, geometry.dtype.itemsize))
        self.restart(0)

    def _first_plan(self, layout: Layout) -> Plan:
        return (
            choice.first_plan(layout, self._barred) if self._zstd_level is None else Plan(layout, PackedLog)
        )

    def restart(self, count: int) -> None:
        """A new plan is reviewed after 1, 2, 4, ... steps, and then once a period."""
        self._since, self.due = count, count + self._geometry.n_envs

    def begin(self, count: int, sides: Sequence[np.ndarray]) -> None:
        """Before the first step that this store takes: compile, and learn what that step shows."""
        if not self._has_begun:
            choice.compile_kernels(only=None if self._zstd_level is None else PackedLog)
            if self._may_scale:
                values_of(SCALES[0], self._geometry.dtype.itemsize)  # compiles
            layout = self._better_layout(count, [as_bytes(side[:1]) for side in sides])
            self.plan = self.plan if layout == self.plan.layout else self._first_plan(layout)
            self._has_begun = True

    def new_log(self) -> FrameLog:
        if self._zstd_level is None:
            return self.plan.new_log(self._geometry.n_envs)
        return PackedLog(self._geometry.n_envs, *self.plan.layout.matrix, self._zstd_level)

    def note_full(self, segment: Segment) -> None:
        """If its log filled within a few steps, bar that codec: each time, for twice as long."""
        if segment.rows < _FEWEST_STEPS * self._geometry.n_envs:
            count = segment.first + segment.rows
            self._barred.add(type(segment.log))
            self._barred_until, self._barred_for = count + self._barred_for, 2 * self._barred_for
            self.plan = self._first_plan(self.plan.layout)
            self.restart(count)

    def drop_scale(self, count: int) -> None:
        """A float was not on the scale. Each time, wait twice as long before trying one again."""
        self.plan = self._first_plan(replace(self.plan.layout, scale=None))
        self._unscaled_until = count + self._unscaled_for
        self._unscaled_for = max(2 * self._unscaled_for, self._period)
        self.restart(count)

    def resume(self, segment: Segment) -> None:
        """Go on as this saved segment did."""
        layout, codec = segment.layout, type(segment.log)
        usable = self._zstd_level is None and codec.suits(*layout.matrix)
        self.plan = Plan(layout, codec) if usable else self._first_plan(layout)

    def _better_layout(self, count: int, sides: list[np.ndarray]) -> Layout:
        """Given the bytes of some consecutive observations of one environment, and perhaps the next ones."""
        pairs = zip(*sides, strict=True) if len(sides) == 2 else pairwise(sides[0])
        layout = choice.better_layout(self.plan.layout, list(pairs))
        if self._may_scale and not layout.scale and count >= self._unscaled_until:
            return replace(layout, scale=find_scale(np.concatenate(sides), layout.itemsize))
        return layout

    def changes_plan(self, store: Store, segment: Segment) -> bool:
        """Check the plan against the newest steps of one environment in the store's open segment."""
        geometry, count = self._geometry, segment.first + segment.rows
        self.due, self._turn = count + min(count - self._since, self._period), self._turn + 1
        if count >= self._barred_until:
            self._barred.clear()
        lanes = segment.lanes(max(segment.rows - _LOOK_BACK * geometry.n_envs, 0), segment.rows)
        lane = int(lanes[self._turn % len(lanes)])
        numbers = (count - len(lanes) + np.flatnonzero(lanes == lane))[-_LOOK_BACK:]
        found = store.fetch(2 * numbers[:, None] + np.arange(geometry.sides))(1)
        layout = self._better_layout(count, [as_bytes(side) for side in found])

        before = self._seen if self._seen[0] == segment.first else (0, 0, 0)
        self._seen = segment.first, segment.log.outlay, int(segment.log.counts.sum())
        new_bytes, new_frames = self._seen[1] - before[1], self._seen[2] - before[2]
        old = self.plan
        if layout != old.layout:
            self.plan = self._first_plan(layout)
        elif self._zstd_level is None and new_frames > 0:
            self.plan = choice.better_codec(old, segment.log, lane, new_bytes / new_frames, self._barred)
        if self.plan != old:
            self._seen = -1, 0, 0
            self.restart(count)
        return self.plan != old
