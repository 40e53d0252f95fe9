"""The compressed store: a list of segments, of which the newest is open for writing."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from replaybank import _saved
from replaybank._core import LatestStacks, Misfit, as_bytes, extents_of
from replaybank.codec.log import FrameLog, roomy
from replaybank.codec.rice import RiceLog
from replaybank.codec.threads import BYTES_PER_THREAD
from replaybank.schema.remote import Remote
from replaybank.storage.base import Geometry, Order, Pending, Store
from replaybank.storage.excerpt import excerpt
from replaybank.storage.lookup import Lookup
from replaybank.storage.open_segment import OpenSegment
from replaybank.storage.piece import Piece
from replaybank.storage.remote_track import OBS_DIFFERS, RemoteEncoder
from replaybank.storage.review import Review
from replaybank.storage.segment import Segment, Track, Unread
from replaybank.storage.segments import Coded, Segments, restored

_REWRITE_BYTES = 8 << 20  # when the plan changes, an open segment no larger than this decoded is rewritten
_SEGMENTS_PER_DOUBLING = 4096  # past this many, segments grow: a process can map only so many files
_MOST_GROWTH = 2  # a generous guess at the most that a codec takes for a byte of a frame
_MOST_GROUPS = 16
_PART_ROWS = 256
_PART_BYTES = 2 << 20
# So much of another store's segment stays a segment of its own.
_WHOLE_ROWS = 1 << 14
_WHOLE_BYTES = 2 << 20
# Of what a device encodes first, so much is compared with the host's result.
_CHECKED_STEPS = 2
_CHECKED_ENVS = 8
_UNKNOWN = -1
_BOOL = np.dtype(bool)
_NO_ENVS = np.zeros(0, np.int64)


def rows_at_once(obs_bytes: int) -> int:
    """The most transitions of one environment to encode in one call."""
    return min(max(_PART_BYTES // max(obs_bytes, 1), 1), _PART_ROWS)


class FrameStore(Store):
    """Memory is freed in two ways: a segment goes when all its transitions have been pushed out, and until
    then it is trimmed each time its dead rows reach an eighth of the capacity or a two-hundredth of the plain
    size.

    `segments` is the writer's, and is only ever replaced whole, so an interrupt cannot leave it half changed.
    Readers get what `commit` last showed them. With `zstd_level`, new frames always go under zstd.
    """

    def __init__(self, geometry: Geometry, zstd_level: int | None = None) -> None:
        super().__init__(geometry)
        self._review = Review(geometry, zstd_level)
        # For a store on disk: writes a closed segment to a file, and gives the piece that maps that file.
        self.write_piece: Callable[[Piece], Piece] | None = None
        self._sized = 0  # the open segment's size when its payload was last added up
        self.clear()

    def clear(self) -> None:
        self._count = self._prepared = 0  # the transitions that have been committed, and that are about to be
        self._forget()
        self._replace(())
        self._show()
        self._review.restart(0)

    def _forget(self) -> None:
        self._end = _UNKNOWN  # the count for which `segments` and `_latest` are right
        # Each environment's last observation, split into frames. The key True is for recorded transitions.
        self._latest: dict[bool, LatestStacks] = {}
        self._encoder: RemoteEncoder | None = None  # which then has them in its place
        self._ahead: Segments | None = None  # where the transitions from `_prepared` to `_end` came from

    def _replace(self, segments: tuple[Segment | Unread, ...]) -> None:
        # Before these counts, the open segment cannot be full, and the oldest has nothing to free.
        self._full_from = self._free_from = 0
        self._has_moved = True  # whether an array of the segments has been replaced since readers saw them
        self.segments = segments
        self._open = segments[-1] if segments and isinstance(segments[-1], OpenSegment) else None

    def _show(self) -> None:
        self._lookup: Lookup | None = None  # that of `_shown`, while it has every segment and is up to date
        self._shown = Segments(self.geometry, self.segments, self._open.shown() if self._open else None)
        self._has_moved = False

    def _resume(self, first: int) -> None:
        """The transitions from `first` on were not committed, or this is the first add."""
        self._forget()
        self._replace(self._closed(first, to_file=True))

    def prepare(
        self, first: int, envs: np.ndarray, sides: Sequence[np.ndarray], newest: np.ndarray
    ) -> np.ndarray:
        if type(sides[0]) is Remote:
            if (found := self._encode_remote(first, envs, sides, newest)) is not None:
                self._end = self._prepared = first + len(envs)
                return found
            sides = list(map(np.asarray, sides))
        if self._end != first or self._encoder is not None:
            self._resume(first)
        self._end = _UNKNOWN
        follows = np.empty(len(envs), _BOOL)
        self._encode(first, envs, sides, newest, follows)
        self._end = self._prepared = first + len(envs)
        return follows

    def _attach(self, first: int, encoder: RemoteEncoder, newest: np.ndarray) -> None:
        """Hand the environments over to a device, unless it has them."""
        if self._end != first or self._encoder is not encoder:
            self._resume(first)
            found = Segments(self.geometry, self.segments).fetch(self.last_places(first, newest)[:, None])
            encoder.load(as_bytes(found(self.threads)[0]))
            self._encoder = encoder
            self._end = first
            self._checks_left = _CHECKED_STEPS

    def avoid(self, codec: type[FrameLog]) -> None:
        """From the next review on, write no frames in this codec, unless it was asked for. Needs no lock."""
        self._review.avoid(codec)

    @property
    def encodes_remotely(self) -> bool:
        return RiceLog.suits(*self._review.plan.layout.matrix)

    def continues(self, first: int, envs: np.ndarray, obs: Remote, newest: np.ndarray) -> np.ndarray:
        """What `prepare` would say of these observations."""
        self._attach(first, obs.encoder, newest)
        return obs.encoder.compare(self._review.plan.layout, envs, (obs, obs)) & OBS_DIFFERS == 0

    def _encode_remote(
        self, first: int, envs: np.ndarray, sides: Sequence[Any], newest: np.ndarray
    ) -> np.ndarray | None:
        """None means that these frames have to go to the host."""
        self._has_moved = True
        review = self._review
        review.begin(first, sides)
        if not self.encodes_remotely:
            return None
        self._attach(first, sides[0].encoder, newest)
        self._end = _UNKNOWN
        segment = self._open
        if segment is not None and first >= review.due:
            review.changes_plan(segment, layout_only=True)
            if not self.encodes_remotely:
                return None
        if (
            segment is None
            or segment.layout != review.plan.layout
            or (first >= self._full_from and self._is_full(segment))
        ):
            segment = self._start(first)
        flags = sides[0].encoder.compare(segment.layout, envs, sides)
        while True:
            try:
                if segment.append_remote(envs, sides, flags):
                    break
                if not segment.rows:
                    return None
            except Misfit:
                review.drop_scale(first)
            segment = self._start(first)
        if self._checks_left:
            self._check_remote(segment, first, sides)
        return flags & OBS_DIFFERS == 0

    def _check_remote(self, segment: OpenSegment, first: int, sides: Sequence[Any]) -> None:
        numbers = np.arange(min(len(sides[0]), _CHECKED_ENVS))
        closed = Segment.from_state(segment.closed(0, segment.rows).piece.contents(), self.geometry)
        for found, side in zip(
            Segments(self.geometry, (closed,)).decoded(first + numbers), sides, strict=True
        ):
            if not np.array_equal(as_bytes(found), as_bytes(np.asarray(side[numbers]))):
                raise RuntimeError(
                    "Frames were compressed wrongly on the device, so this step was not stored. This is a "
                    "bug in replaybank: please report it with the card's name. Add to the bank itself "
                    "meanwhile."
                )
        self._checks_left -= 1

    def prepare_recorded(self, first: int, size: int, sides: Sequence[np.ndarray] | Coded) -> None:
        """Its `commit` needs no sides."""
        if not isinstance(sides, Coded):
            ahead = None
            stop = first + size
        elif (ahead := sides.source) is self._ahead and (stop := first + len(sides.numbers)) == self._end:
            self._prepared = first + size
            return
        else:
            stop = first + len(sides.numbers)
        if self._end != first:
            self._resume(first)
        self._end = _UNKNOWN
        self._has_moved = True
        if isinstance(sides, Coded):
            self._take_in(first, sides)
        else:
            self._encode_recorded(first, size, lambda part: [side[part] for side in sides])
        self._ahead = ahead
        self._prepared = first + size
        self._end = stop

    def _encode(
        self,
        first: int,
        envs: np.ndarray,
        sides: Sequence[np.ndarray],
        newest: np.ndarray,
        follows: np.ndarray,
    ) -> None:
        """With no `newest`, the transitions are of none of the environments."""
        segment = self._open
        is_recorded = newest is _NO_ENVS
        try:
            is_due = first >= self._full_from or first >= self._review.due
            if is_due or segment is None or not segment.encoded:
                segment = self._segment_for(first, sides, newest)
            while True:
                if (latest := self._latest.get(is_recorded)) is None:
                    latest = self._last(first, newest, is_recorded)
                if self._append(segment, envs, sides, latest, follows, is_recorded):
                    return
                self._review.note_full(segment)
                self._latest = {}
                segment = self._start(first)
        except Misfit:
            self._review.drop_scale(first)
            self._latest = {}
            self._start(first)
            self._encode(first, envs, sides, newest, follows)

    def _segment_for(self, first: int, sides: Sequence[np.ndarray], newest: np.ndarray) -> OpenSegment:
        """The open segment, or a new one if that is full or a review changes the plan."""
        segment = self._open
        review = self._review
        if segment is None or not segment.encoded:
            review.begin(first, sides)
        if segment is None or (not segment.encoded and segment.layout != review.plan.layout):
            return self._start(first)
        is_full = first >= self._full_from and self._is_full(segment)
        has_new_plan = (is_full or first >= review.due) and review.changes_plan(segment)
        if has_new_plan and self._rewrite(segment, newest, newest is _NO_ENVS):
            return self._open or segment
        return self._start(first) if has_new_plan or is_full else segment

    def _append(
        self,
        segment: OpenSegment,
        envs: np.ndarray,
        sides: Sequence[np.ndarray],
        latest: LatestStacks,
        follows: np.ndarray,
        is_recorded: bool,
    ) -> bool:
        """Encode a transition for each of `envs`, and update `latest` and `follows`. False means full."""
        writer = segment.writers.get(is_recorded)
        if writer is None or segment.rows + len(envs) > len(segment.ends):
            self._has_moved = True
            writer = segment.make_room(len(envs), is_recorded)
        if (waiting := writer.append(envs, sides, latest, follows, segment.ends, segment.rows)) is not None:
            self._has_moved = True
            if not segment.finish(waiting, is_recorded):
                return False
        segment.rows += len(envs)
        return True

    def _last(self, first: int, newest: np.ndarray, is_recorded: bool) -> LatestStacks:
        if (latest := self._latest.get(is_recorded)) is None:
            layout = self._review.plan.layout
            latest = LatestStacks(1 if is_recorded else self.geometry.n_envs, layout.depth, layout.frame_size)
            if not is_recorded:
                newest_rows = self._open.shown() if self._open and self._open.rows else None
                shown = Segments(self.geometry, self.segments, newest_rows)
                found = shown.fetch(self.last_places(first, newest)[:, None])(self.threads)[0]
                latest.set(layout.compiled, found)
            self._latest[is_recorded] = latest
        return latest

    def _encode_recorded(self, first: int, size: int, sides: Callable[[slice], Sequence[np.ndarray]]) -> None:
        most = rows_at_once(self.geometry.obs_bytes)
        done = 0
        while done < size:
            rows = min(most, size - done, max(self._review.due - first - done, 1))
            self._encode(
                first + done,
                np.zeros(rows, np.int64),
                sides(slice(done, done + rows)),
                _NO_ENVS,
                np.empty(rows, bool),
            )
            done += rows

    def _take_in(self, first: int, coded: Coded) -> None:
        for source, rows in coded.source.runs(coded.numbers):
            self._take_rows(first, source, rows, coded.is_copy)
            first += len(rows)

    def _take_rows(self, first: int, source: Segment, rows: np.ndarray, is_copy: bool) -> None:
        """Take rows of a closed segment, in the cheapest way that keeps them small."""
        is_range = rows[-1] - rows[0] == len(rows) - 1 and bool((rows[1:] > rows[:-1]).all())
        referring = [log for _, log in source.tracks if log.HAS_REFERENCES]
        if not is_range and any(len(log.counts) > 1 for log in referring):
            return self._encode_again(first, source, rows)  # a merge would bring most of the other lanes
        stays_whole = is_range and self._stays_whole(source, len(rows))
        if is_copy and (stays_whole or referring):
            if (part := excerpt(source, rows)) is None:
                return self._in_halves(first, source, rows, partial(self._take_rows, is_copy=True))
            source = part
            rows = np.arange(len(rows))
        if not stays_whole:
            return self._merge(first, source, rows)
        whole = source.closed(rows.item(0), rows.item(-1) + 1, first)
        self._replace((*self._closed(first, to_file=True), self._kept(whole)))

    def _stays_whole(self, source: Segment, rows: int) -> bool:
        """Whether so many consecutive rows of another store's segment make a segment of their own."""
        if not ((rows >= _WHOLE_ROWS or source.size >= _WHOLE_BYTES) and 2 * rows > source.rows):
            return False
        step_bytes = self._step_bytes(source.tracks)
        limit = self._limit(sum([log.SEGMENT_BYTES for _, log in source.tracks]), step_bytes)
        # `add` looks at the limit only when a log grows, so it passes it by the spare room and a step.
        return source.size <= roomy(roomy(limit)) + _MOST_GROWTH * step_bytes

    def _in_halves(
        self, first: int, source: Segment, rows: np.ndarray, take: Callable[[int, Segment, np.ndarray], None]
    ) -> None:
        if len(rows) == 1:
            return self._encode_again(first, source, rows)
        half = len(rows) // 2
        take(first, source, rows[:half])
        take(first + half, source, rows[half:])

    def _encode_again(self, first: int, source: Segment, rows: np.ndarray) -> None:
        owner = Segments(self.geometry, (source,))
        self._encode_recorded(first, len(rows), lambda part: owner.decoded(source.first + rows[part]))

    def _merge(self, first: int, source: Segment, rows: np.ndarray) -> None:
        step_bytes = self._step_bytes(source.tracks)
        share = self._share(source.tracks, step_bytes) * len(rows) / source.rows
        if len(rows) > _WHOLE_ROWS or (share > 1 and len(rows) > 1):
            return self._in_halves(first, source, rows, self._merge)
        segment = self._open
        if segment is not None and segment.rows:
            has_room = (
                segment.rows + len(rows) <= self.geometry.capacity
                and self._share(segment.merged, step_bytes) + share <= 1
                and not (segment.encoded and self._is_full(segment))
            )
            if has_room and segment.merge(source, rows):
                return
        if not self._start(first).merge(source, rows):
            self._start(first)
            self._in_halves(first, source, rows, self._merge)

    def _step_bytes(self, tracks: Sequence[Track]) -> int:
        """Those of one step, here or where these tracks were written, whichever are more."""
        lanes = sum([len(log.counts) for _, log in tracks])
        return max(lanes, self.geometry.n_envs) * tracks[0].layout.stack_size

    def _share(self, tracks: Sequence[Track], step_bytes: int) -> float:
        """How much of a segment these tracks fill. Each counts against its own codec's limit."""
        return sum([log.payload / self._limit(log.SEGMENT_BYTES, step_bytes) for _, log in tracks])

    def _limit(self, wanted: int, step_bytes: int) -> int:
        """The payload at which a segment is closed, if its codecs would close it at `wanted`."""
        # Several steps must fit, or nothing is shared. In a small store, spare room must stay small.
        plain_bytes = self.geometry.plain_bytes
        limit = min(max(wanted, 16 * step_bytes), plain_bytes // 16)
        limit = max(limit, min(8 * step_bytes, plain_bytes // 4))
        return limit << len(self.segments) // _SEGMENTS_PER_DOUBLING

    def _is_full(self, segment: OpenSegment) -> bool:
        geometry = self.geometry
        logs = [track.log for track in segment.tracks]
        size = segment.size
        wanted = sum([log.SEGMENT_BYTES for log in logs])
        limit = self._limit(wanted, geometry.n_envs * segment.layout.stack_size)
        room = limit - size
        if size != self._sized:  # the payload is worth adding up only after it has grown
            self._sized = size
            room = limit - sum([log.payload for log in logs])
            if room <= 0:
                self._sized = 0
                return segment.rows > 0
        rows = segment.rows + room // (_MOST_GROWTH * geometry.sides * segment.layout.stack_size)
        self._full_from = segment.first + min(rows, geometry.capacity)
        return segment.rows >= geometry.capacity

    def _opened(self, first: int) -> OpenSegment:
        n_envs = self.geometry.n_envs
        layout = self._review.plan.layout
        count = max(
            min(self.threads, _MOST_GROUPS, n_envs, n_envs * layout.frame_size // BYTES_PER_THREAD), 1
        )
        groups = [range(*bounds) for bounds in pairwise(n_envs * n // count for n in range(count + 1))]
        if self._open is None or self._open.layout != layout:
            self._latest = {}
        return OpenSegment(first, self.geometry.sides, layout, self._review.log_maker(), groups)

    def _start(self, first: int) -> OpenSegment:
        """Close the open segment at transition `first`, and open another there."""
        segment = self._opened(first)
        self._replace((*self._closed(first, to_file=True), segment))
        return segment

    def _kept(self, closed: Segment) -> Segment | Unread:
        return Unread.of(self.write_piece(closed.piece)) if self.write_piece else closed

    def _closed(self, count: int, to_file: bool) -> tuple[Segment | Unread, ...]:
        """The segments of the first `count` transitions, all closed."""
        kept = [segment for segment in self.segments if segment.first < count and segment.rows]
        if kept and ((last := kept[-1]).is_open or last.first + last.rows > count):
            closed = last.read(self.geometry).closed(0, min(count - last.first, last.rows))
            kept[-1] = self._kept(closed) if to_file else closed
        return tuple(kept)

    def _rewrite(self, old: OpenSegment, newest: np.ndarray, is_recorded: bool) -> bool:
        """Encode the open segment again under the new plan, if it is small and simple, and fits."""
        small = old.rows * old.sides * self.geometry.obs_bytes <= _REWRITE_BYTES
        if not (small and len(old.tracks) == 1 and old.has_recorded == is_recorded):
            return False
        rows = np.arange(old.rows)
        new = self._opened(old.first)
        found = Segments(self.geometry, (old,), old.shown()).decoded(old.first + rows)
        latest = self._last(old.first + old.rows, newest, is_recorded)
        self._latest = {}
        if not self._append(new, old.lanes(rows), found, latest, np.empty(old.rows, bool), is_recorded):
            return False
        self._latest = {is_recorded: latest}
        self._replace((*self.segments[:-1], new))
        return True

    def commit(self, first: int, sides: object) -> None:
        self._count = self._prepared
        if self._count >= self._free_from:
            self._free()
        shown = self._shown
        if self._has_moved:
            self._show_moves()
        elif shown.newest is not None:
            shown.extents = extents_of(shown.newest.views)
            shown.count = self._count

    def _show_moves(self) -> None:
        shown = self._shown
        newest = self._open.shown() if self._open else None
        if shown.each is not self.segments or (newest and not shown.has_tracks_of(newest)):
            return self._show()
        self._lookup = None
        if newest is not None:
            shown.advance(newest)
        self._has_moved = False

    def _free(self) -> None:
        geometry = self.geometry
        oldest = self.segments[0]
        dead = self._count - geometry.capacity - oldest.first
        worth_freeing = oldest.rows
        if isinstance(oldest, Segment) and not (oldest.is_open or oldest.is_mapped):
            costly = -(-geometry.plain_bytes * oldest.rows // (200 * oldest.size))
            worth_freeing = min(worth_freeing, costly, -(-geometry.capacity // 8))
        if dead < worth_freeing:
            self._free_from = self._count + worth_freeing - dead
        elif dead >= oldest.rows:
            keep_from = oldest.first + dead
            self._replace(tuple(each for each in self.segments if each.first + each.rows > keep_from))
        elif isinstance(oldest, Segment):
            self._replace((oldest.closed(dead, oldest.rows), *self.segments[1:]))

    def grow(self, capacity: int, count: int) -> None:
        """Its capacity takes no memory, so it has the largest from the start."""

    def seal(self) -> None:
        self._resume(self._count)
        self._show()

    def frozen(self, count: int) -> Segments:
        """The first `count` transitions, in closed segments that later adds do not change."""
        return Segments(self.geometry, self._closed(count, to_file=False))

    def take(self, first: int, count: int) -> Segments:
        """Closed copies of the transitions from `first` to `count`, numbered from 0. `drop` forgets them."""
        kept = [
            each.read(self.geometry) for each in self.segments if first <= each.first < count and each.rows
        ]
        closed = [each.closed(0, min(each.rows, count - each.first), each.first - first) for each in kept]
        return Segments(self.geometry, tuple(closed))

    def drop(self) -> None:
        """Forget every transition, but go on counting."""
        self._latest = {}
        self._replace(())
        self._show()

    def put_back(self, first: int, taken: Segments) -> None:
        """Undo `drop`, given what `take` gave. Transitions may have been added since."""
        earlier = [each.read(self.geometry).closed(0, each.rows, first + each.first) for each in taken.each]
        self._replace((*earlier, *self.segments))
        self._show()

    def write_newest(self, count: int) -> None:
        """Write the open segment's new rows as an increment, merged with earlier ones no larger."""
        if self.write_piece and (segment := self._open) and segment.first < count:
            kept = list(segment.increments)
            start = kept[-1].first + kept[-1].rows if kept else segment.first
            if start < count:
                while kept and kept[-1].rows <= count - start:
                    start = kept.pop().first
                piece = segment.closed(start - segment.first, count - segment.first).piece
                segment.increments = (*kept, Unread.of(self.write_piece(piece)))

    def locate(self, places: np.ndarray) -> tuple[Lookup, np.ndarray] | None:
        """What reads these places, and their runs; or None if they need no segment.

        The lookup is new when the segments change.
        """
        lookup = self._shown.lookup(places)
        return None if lookup is None else (lookup, lookup.locate(places, True, self._shown.count)[0])

    def fetch(self, places: np.ndarray, order: Order = False) -> Pending:
        if (lookup := self._lookup) is None:
            if (lookup := self._shown.lookup(places)) is None:
                return self._shown.fetch(places, order)
            self._lookup = lookup if self._shown.is_complete else None
        return partial(lookup.read, *lookup.locate(places, order, self._shown.count))

    def memory(self) -> Counter[str]:
        parts = Counter({"working memory": sum([each.nbytes for each in self._latest.copy().values()])})
        for segment in self.segments:
            parts.update(segment.memory())
        return parts

    def state(self, count: int) -> _saved.State:
        parts = self.segments[-1].increments if self.segments else ()
        if parts and parts[-1].first + parts[-1].rows == count:
            return {"segments": [segment.piece for segment in (*self.segments[:-1], *parts)]}
        segments = self._closed(count, to_file=False)
        if segments and not any(each is segments[-1] for each in self.segments):
            segments[-1].piece.is_growing = True
        return {"segments": [segment.piece for segment in segments]}

    def reuse_segments(self, earlier: "FrameStore") -> None:
        """Take over those of another store's segments that it has read, and checked, from the same files."""
        checked = {each.piece: each for each in earlier.segments if isinstance(each, Unread)}
        self._replace(tuple(checked.get(each.piece, each) for each in self.segments))
        self._show()

    def restore(self, state: _saved.State, oldest: int, count: int) -> None:
        self._replace(segments := restored(state, self.geometry, oldest, count).each)
        self._count = self._prepared = count
        self._show()
        self._review.restart(count)
        if segments and isinstance(segments[-1], Segment):
            self._review.resume(segments[-1].tracks[-1])
