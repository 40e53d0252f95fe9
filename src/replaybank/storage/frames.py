"""The compressed store: a list of segments, of which the newest is open for writing."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from replaybank import _saved
from replaybank.storage.base import Geometry, Pending, Store
from replaybank.storage.layout import as_bytes
from replaybank.storage.lookup import Lookup
from replaybank.storage.piece import Piece
from replaybank.storage.review import Review
from replaybank.storage.scaling import Misfit
from replaybank.storage.segment import Segment, Unread

_REWRITE_BYTES = 8 << 20  # when the plan changes, an open segment no larger than this decoded is rewritten
_SEGMENTS_PER_DOUBLING = 4096  # past this many, segments grow: a process can map only so many files
_MOST_GROWTH = 2  # a generous guess at the most that a codec takes for a byte of a frame
_UNKNOWN = -1


class _Index:
    """The lookup over those of a list of segments that have been read."""

    def __init__(self, geometry: Geometry, segments: tuple[Segment | Unread, ...]) -> None:
        ready = [segment for segment in segments if isinstance(segment, Segment)]
        self.segments, self.lookup = segments, Lookup(geometry, ready) if ready else None
        self.is_complete = len(ready) == len(segments)
        self._firsts = np.array([2 * segment.first for segment in segments], np.int64)
        self._is_unread = np.array([isinstance(segment, Unread) for segment in segments] + [False])

    def unread(self, places: np.ndarray) -> set[int]:
        """The numbers of the segments that must be read for these places."""
        numbers = self._firsts.searchsorted(places, "right") - 1
        return set(numbers[self._is_unread[numbers]].tolist())


class FrameStore(Store):
    """Memory is freed in two ways: a segment goes when all its transitions have been pushed out, and until
    then it is trimmed each time its dead rows reach an eighth of the capacity or a two-hundredth of the plain
    size.

    `segments` is only ever replaced whole, so an interrupt cannot leave it half changed.
    With `zstd_level`, frames are still shared but always go under zstd.
    """

    def __init__(self, geometry: Geometry, zstd_level: int | None = None) -> None:
        super().__init__(geometry)
        self._review = Review(geometry, zstd_level)
        # For a store on disk: writes a closed segment to a file, and gives the piece that maps that file.
        self.shelve: Callable[[Piece], Piece] | None = None
        self._sized = 0  # the open log's capacity when its payload was last added up
        self.clear()

    def clear(self) -> None:
        self.segments: tuple[Segment | Unread, ...] = ()
        self._index: _Index | None = None
        # Before these counts, the open segment cannot be ripe, and the oldest has nothing to free.
        self._ripe_from = self._free_from = 0
        self._review.restart(0)
        self._forget()

    def _forget(self) -> None:
        self._end = _UNKNOWN  # the count for which `_latest` and the open segment are right
        self._latest = np.empty((0, 0), np.uint8)  # each environment's last observation, split into frames

    def prepare(
        self, first: int, envs: np.ndarray, sides: Sequence[np.ndarray], newest: np.ndarray
    ) -> np.ndarray:
        segment = self.segments[-1] if self._end == first else None
        self._end = _UNKNOWN
        try:
            if not isinstance(segment, Segment):  # the first add, or the one before was not committed
                self._review.begin(first, sides)
                segment = self._start(first, newest)
            elif (ripe := first >= self._ripe_from and self._is_ripe(segment)) or first >= self._review.due:
                changed = self._review.changes_plan(self, segment)
                if changed and segment.rows * segment.sides * self.geometry.obs_bytes <= _REWRITE_BYTES:
                    segment = self._rewrite(segment, newest)
                elif changed or ripe:
                    segment = self._start(first, newest)
            return self._append(segment, first, envs, sides, newest)
        except Misfit:
            self._review.drop_scale(first)
            return self._append(self._start(first, newest), first, envs, sides, newest)

    def _append(
        self, segment: Segment, first: int, envs: np.ndarray, sides: Sequence[np.ndarray], newest: np.ndarray
    ) -> np.ndarray:
        follows, stacks = np.empty(len(envs), bool), segment.layout.stacks(sides)
        while not segment.append(envs, stacks, self._latest, follows):
            self._review.note_full(segment)
            segment = self._start(first, newest)
        self._end = first + len(envs)
        return follows

    def _is_ripe(self, segment: Segment) -> bool:
        log, geometry = segment.log, self.geometry
        if log.size != self._sized:  # the payload is worth adding up only after it has grown
            self._sized = log.size
            # Several steps must fit, or nothing is shared. In a small store, spare room must stay small.
            step_bytes = geometry.n_envs * segment.layout.stack_size
            limit = min(max(log.SEGMENT_BYTES, 16 * step_bytes), geometry.plain_bytes // 16)
            limit = max(limit, min(8 * step_bytes, geometry.plain_bytes // 4))
            room = (limit << len(self.segments) // _SEGMENTS_PER_DOUBLING) - log.payload
            if room <= 0:
                return True
            rows = segment.rows + room // (_MOST_GROWTH * geometry.sides * segment.layout.stack_size)
            self._ripe_from = segment.first + min(rows, geometry.capacity)
        return segment.rows >= geometry.capacity

    def _opened(self, first: int) -> Segment:
        return Segment.opened(first, self._review.plan.layout, self._review.new_log(), self.geometry.sides)

    def _find_latest(self, first: int, newest: np.ndarray) -> None:
        self._latest = self._review.plan.layout.split(as_bytes(self.last_observations(first, newest))).copy()

    def _start(self, first: int, newest: np.ndarray) -> Segment:
        """Close the open segment at transition `first`, and open another there."""
        self._find_latest(first, newest)
        segment = self._opened(first)
        self._replace((*self._closed(first, shelve=True), segment))
        return segment

    def _closed(self, count: int, shelve: bool) -> tuple[Segment | Unread, ...]:
        """The segments of the first `count` transitions, all closed."""
        kept = [segment for segment in self.segments if segment.first < count and segment.rows]
        if (
            kept
            and isinstance(last := kept[-1], Segment)
            and (last.is_open or last.first + last.rows > count)
        ):
            kept[-1] = closed = last.closed(0, min(count - last.first, last.rows))
            if shelve and self.shelve:
                kept[-1] = Unread.of(self.shelve(closed.piece))
        return tuple(kept)

    def _replace(self, segments: tuple[Segment | Unread, ...]) -> None:
        self._ripe_from = self._free_from = 0
        self.segments = segments
        self._index = None  # which would keep the old segments alive

    def _rewrite(self, old: Segment, newest: np.ndarray) -> Segment:
        """Encode the open segment again under the new plan, if it fits."""
        count = old.first + old.rows
        found = self.fetch(2 * np.arange(old.first, count)[:, None] + np.arange(old.sides))(1)
        new = self._opened(old.first)
        self._find_latest(count, newest)
        stacks = new.layout.stacks(found)
        if not new.append(old.lanes(0, old.rows), stacks, self._latest, np.empty(old.rows, bool)):
            return self._start(count, newest)
        self._replace((*self.segments[:-1], new))
        return new

    def commit(self, first: int, sides: Sequence[np.ndarray]) -> None:
        if self._end < self._free_from:
            return
        geometry, oldest = self.geometry, self.segments[0]
        dead, worth_freeing = self._end - geometry.capacity - oldest.first, oldest.rows
        if isinstance(oldest, Segment) and not (oldest.is_open or oldest.is_mapped):
            costly = -(-geometry.plain_bytes * oldest.rows // (200 * oldest.log.size))
            worth_freeing = min(worth_freeing, costly, -(-geometry.capacity // 8))
        if dead < worth_freeing:
            self._free_from = self._end + worth_freeing - dead
        elif dead >= oldest.rows:
            keep_from = oldest.first + dead
            self._replace(tuple(each for each in self.segments if each.first + each.rows > keep_from))
        elif isinstance(oldest, Segment):
            self._replace((oldest.closed(dead, oldest.rows), *self.segments[1:]))

    def seal(self) -> None:
        if self._end != _UNKNOWN:
            count = self._end
            self._forget()
            self._replace(self._closed(count, shelve=True))

    def shelve_newest(self, count: int) -> None:
        """Write the open segment's new rows as an instalment, merged with earlier ones no larger."""
        segment = self.segments[-1] if self.segments else None
        if self.shelve and isinstance(segment, Segment) and segment.is_open and segment.first < count:
            kept = list(segment.instalments)
            start = kept[-1].first + kept[-1].rows if kept else segment.first
            if start < count:
                while kept and kept[-1].rows <= count - start:
                    start = kept.pop().first
                piece = segment.closed(start - segment.first, count - segment.first).piece
                segment.instalments = (*kept, Unread.of(self.shelve(piece)))

    def lookup(self, places: np.ndarray) -> Lookup | None:
        """What finds these places, or None if they need no segment. It is new when the segments change."""
        if self._index is None or self._index.segments is not self.segments:
            self._index = _Index(self.geometry, self.segments)
        if not self._index.is_complete and (wanted := self._index.unread(places)):
            segments = list(self.segments)
            for number in wanted:
                if isinstance(unread := segments[number], Unread):
                    segments[number] = unread.read(self.geometry)
            self._replace(tuple(segments))
            return self.lookup(places)
        return self._index.lookup

    def fetch(self, places: np.ndarray, in_order: bool = False) -> Pending:
        if lookup := self.lookup(places):
            return lookup.fetch(places, in_order)
        shape, dtype = (len(places), *self.geometry.shape), self.geometry.dtype
        return lambda threads: [np.zeros(shape, dtype) for _ in range(places.shape[1])]

    def memory(self) -> Counter[str]:
        parts = Counter({"working memory": self._latest.nbytes})
        for segment in self.segments:
            parts.update(segment.memory())
        return parts

    def state(self, count: int) -> _saved.State:
        parts = self.segments[-1].instalments if self.segments else ()
        if parts and parts[-1].first + parts[-1].rows == count:
            return {"segments": [segment.piece for segment in (*self.segments[:-1], *parts)]}
        segments = self._closed(count, shelve=False)
        if segments and not any(each is segments[-1] for each in self.segments):
            segments[-1].piece.is_growing = True
        return {"segments": [segment.piece for segment in segments]}

    def _restored(self, saved: _saved.State | Piece) -> Segment | Unread:
        if not isinstance(saved, Piece):
            return Segment.from_state(saved, self.geometry)
        return Unread.of(saved) if saved.path else Unread.of(saved).read(self.geometry)

    def reuse_segments(self, earlier: "FrameStore") -> None:
        """Take over those of another store's segments that it has read, and checked, from the same files."""
        checked = {each.piece: each for each in earlier.segments if isinstance(each, Segment)}
        self._replace(tuple(checked.get(each.piece, each) for each in self.segments))

    def restore(self, state: _saved.State, oldest: int, count: int) -> None:
        segments = tuple(map(self._restored, _saved.field(state, "segments", list)))
        starts = [segment.first for segment in segments] + [count]
        joined = all(s.first + s.rows == start for s, start in zip(segments, starts[1:], strict=True))
        _saved.expect(joined and starts[0] <= oldest, "the segments do not cover the transitions")
        self._replace(segments)
        self._review.restart(count)
        if segments and isinstance(segments[-1], Segment):
            self._review.resume(segments[-1])
