"""The compressed store: a list of segments, of which the newest is open for writing."""

import threading
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np

from replaybank import _saved
from replaybank.codec.packed import PackedLog
from replaybank.storage import choice
from replaybank.storage.base import OBS, Ring, Store
from replaybank.storage.choice import Plan
from replaybank.storage.layout import Layout, as_bytes
from replaybank.storage.lookup import Lookup
from replaybank.storage.segment import Segment

_SEGMENT_BYTES = 4 << 20  # bounds the copy that closing or trimming a segment makes, and so the slowest add
_REWRITE_BYTES = 8 << 20  # when the plan changes, an open segment no larger than this decoded is rewritten
_REVIEW_EVERY = 256  # transitions


class FrameStore(Store):
    """Memory is freed in two ways: a segment goes when the ring has overwritten all its rows, and until then
    it is trimmed each time its dead rows reach an eighth of the ring or a two-hundredth of the plain size.

    With `zstd_level`, frames are still shared but always go under zstd.
    """

    def __init__(self, ring: Ring, zstd_level: int | None = None) -> None:
        super().__init__(ring)
        self._zstd_level = zstd_level
        self._plan = self._first_plan(Layout(ring.shape, ring.dtype.itemsize))
        self._plan_age = 0  # in rows
        self._review_period = max(_REVIEW_EVERY // ring.n_envs, 8)
        # Several rows must fit, or nothing is shared. In a small ring, spare room must stay a small part.
        self._segment_bytes = min(
            max(_SEGMENT_BYTES, 16 * ring.n_envs * ring.obs_bytes), ring.plain_bytes // 16
        )
        self._follows = np.zeros(ring.n_envs, bool)
        self._sized = 0  # the open log's capacity when its payload was last added up
        self._reviewed = (0, 0)  # its payload and its frames at the last review
        self.lock = threading.RLock()  # kernels release the GIL, and must not read what another thread frees
        self.clear()

    def _first_plan(self, layout: Layout) -> Plan:
        return choice.first_plan(layout) if self._zstd_level is None else Plan(layout, PackedLog)

    def clear(self) -> None:
        with self.lock:
            self.count = 0
            self.segments: list[Segment] = []
            self._open: Segment | None = None
            self._latest: np.ndarray | None = None  # each environment's newest observation, split
            self._lookup: Lookup | None = None

    def add(self, *sides: np.ndarray) -> None:
        with self.lock:
            if self._open is not None and self._is_ripe(self._open):
                self._review()
                self._close()
            self._append([as_bytes(side) for side in sides])
            if self.count - self.ring.rows > self.segments[0].first:
                self._free()
            age = self._plan_age = self._plan_age + 1
            if age % self._review_period == 0 or (age < self._review_period and age & (age - 1) == 0):
                self._review()

    def _is_ripe(self, segment: Segment) -> bool:
        if segment.log.size != self._sized:  # the payload is worth adding up only after it has grown
            self._sized = segment.log.size
            if segment.log.payload >= self._segment_bytes:
                return True
        return segment.rows >= self.ring.rows

    def _append(self, sides: list[np.ndarray]) -> None:
        follows = self._follows
        while True:
            if self._latest is None:
                self._latest = self._plan.layout.split(self._newest_observations())
            segment = self._open or self._start()
            if segment.append([segment.layout.split(side) for side in sides], self._latest, follows):
                self.count += 1
                return
            if not segment.rows:  # this one row has more than a dictionary can hold
                self._plan = replace(self._plan, codec=PackedLog)
            self._close()
            self._latest = None

    def _newest_observations(self) -> np.ndarray:
        ring = self.ring
        if not self.segments:
            return np.zeros((ring.n_envs, ring.obs_bytes), np.uint8)
        slots = np.full(ring.n_envs, (self.count - 1) % ring.rows)
        return as_bytes(self.read(slots, np.arange(ring.n_envs), ring.sides - 1)).copy()

    def _start(self) -> Segment:
        ring, layout = self.ring, self._plan.layout
        geometry, level = (ring.n_envs, *layout.matrix), self._zstd_level
        log = self._plan.codec(*geometry) if level is None else PackedLog(*geometry, level)
        self._open = Segment(self.count, layout, log, np.zeros((0, ring.n_envs, ring.sides), np.uint16))
        self.segments.append(self._open)
        self._lookup, self._sized, self._reviewed = None, 0, (0, 0)
        return self._open

    def _close(self) -> None:
        if self._open is not None:
            self.segments[-1:] = [self._open.closed()] if self._open.rows else []
            self._open = self._lookup = None

    def seal(self) -> None:
        with self.lock:
            self._close()
            self._latest = None

    def _free(self) -> None:
        ring, oldest = self.ring, self.segments[0]
        dead = self.count - ring.rows - oldest.first
        if dead >= oldest.rows:
            del self.segments[0]
            self._lookup = None
        elif 8 * dead >= ring.rows or 200 * dead * oldest.log.size >= ring.plain_bytes * oldest.rows:
            self.segments[0] = oldest.closed(dead)
            self._lookup = None

    def _review(self) -> None:
        """Check the plan against the newest rows of one environment, and change it if another is better."""
        segment, ring = self._open, self.ring
        if segment is None:
            return
        env = (self._plan_age // self._review_period) % ring.n_envs
        slots = np.arange(max(self.count - 4, self.count - ring.rows, 0), self.count) % ring.rows
        sides = self._read_bytes(slots, np.full(len(slots), env))
        pairs = zip(*sides, strict=True) if ring.sides == 2 else pairwise(sides[0])
        layout = choice.better_layout(self._plan, list(pairs))

        payload, frames = segment.log.payload, int(segment.log.counts.sum())
        new_bytes, new_frames = payload - self._reviewed[0], frames - self._reviewed[1]
        self._reviewed, plan = (payload, frames), self._plan
        if layout != plan.layout:
            plan = self._first_plan(layout)
        elif self._zstd_level is None and new_frames:
            plan = choice.better_codec(plan, segment.log, env, new_bytes / new_frames)
        if plan != self._plan:
            self._adopt(plan, segment)
        else:
            self._plan = plan

    def _adopt(self, plan: Plan, segment: Segment) -> None:
        ring, follows = self.ring, self._follows.copy()
        self._plan, self._plan_age, self._latest = plan, 0, None
        if segment.rows * ring.n_envs * ring.sides * ring.obs_bytes > _REWRITE_BYTES:
            self._close()
            return
        slots = np.arange(segment.first, self.count).repeat(ring.n_envs) % ring.rows
        sides = self._read_bytes(slots, np.tile(np.arange(ring.n_envs), segment.rows))
        self.segments.pop()
        self.count, self._open, self._lookup = segment.first, None, None
        self._latest = np.zeros((ring.n_envs, ring.obs_bytes), np.uint8)
        for at in range(0, len(slots), ring.n_envs):
            self._append([side[at : at + ring.n_envs] for side in sides])
        self._follows = follows

    @property
    def lookup(self) -> Lookup:
        """A new object whenever the list of segments has changed. Use it under `lock`."""
        if self._lookup is None:
            self._lookup = Lookup(self.ring, self.segments)
        return self._lookup

    def _read(self, slots: list[np.ndarray], envs: np.ndarray, first_side: int) -> list[np.ndarray]:
        with self.lock:
            if not self.segments:
                return [np.zeros((len(envs), *self.ring.shape), self.ring.dtype) for _ in slots]
            return self.lookup.read(slots, envs, first_side)

    def _read_bytes(self, slots: np.ndarray, envs: np.ndarray) -> list[np.ndarray]:
        return [as_bytes(side) for side in self._read([slots] * self.ring.sides, envs, OBS)]

    def read(self, slots: np.ndarray, envs: np.ndarray, side: int = OBS) -> np.ndarray:
        return self._read([slots], envs, side)[0]

    def read_pair(self, slots: np.ndarray, next_slots: np.ndarray, envs: np.ndarray) -> list[np.ndarray]:
        return self._read([slots, next_slots], envs, OBS)

    def follows(self) -> np.ndarray:
        return self._follows

    def memory(self) -> Counter[str]:
        with self.lock:
            parts = Counter({"working memory": 0 if self._latest is None else self._latest.nbytes})
            for segment in self.segments:
                parts.update(segment.memory())
            return parts

    def state(self) -> _saved.State:
        with self.lock:
            return {"segments": [(s.closed() if s is self._open else s).state() for s in self.segments]}

    def restore(self, state: _saved.State, count: int) -> None:
        segments = [Segment.from_state(each, self.ring) for each in _saved.field(state, "segments", list)]
        starts = [segment.first for segment in segments] + [count]
        joined = all(s.first + s.rows == start for s, start in zip(segments, starts[1:], strict=True))
        oldest = max(count - self.ring.rows, 0)
        covered = starts[0] <= oldest < starts[1] if segments else count == 0
        _saved.expect(joined and covered, "the segments do not cover the rows of the buffer")
        self.segments, self.count = segments, count
        if segments:
            layout, codec = segments[-1].layout, type(segments[-1].log)
            usable = self._zstd_level is None and codec.suits(*layout.matrix)
            self._plan = Plan(layout, codec if usable else PackedLog)
