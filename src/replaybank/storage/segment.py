"""A run of consecutive transitions that owns all the frames it refers to, and so can be freed on its own."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from replaybank import _saved
from replaybank._core import LogView, extents_of
from replaybank.codec.log import Extent, FrameLog
from replaybank.codec.registry import CODECS
from replaybank.storage.base import Geometry
from replaybank.storage.layout import MAX_DEPTH, Layout
from replaybank.storage.piece import Piece
from replaybank.storage.scaling import FLOATS, SCALES

MAX_TRACKS = 64
_MAX_LANES = 1 << 16
_OBJECT_BYTES = 3000  # the Python objects around a track's arrays
_known_layout = lru_cache(maxsize=64)(Layout)  # Every chunk has one, and it keeps what it has worked out.


class Track(NamedTuple):
    """A log of frames, and how they make observations."""

    layout: Layout
    log: FrameLog

    def state(self) -> _saved.State:
        layout, log = self
        stack = {
            "depth": layout.depth,
            "last_axis": layout.last_axis,
            "height": log.height,
            "width": log.width,
        }
        return log.state() | stack | ({"scale": SCALES.index(layout.scale)} if layout.scale else {})

    @classmethod
    def from_state(cls, state: _saved.State, geometry: Geometry) -> Track:
        depth = _saved.integer(state, "depth", 1, MAX_DEPTH)
        last_axis = _saved.field(state, "last_axis", bool)
        divides = geometry.shape[-1 if last_axis else 0] % depth == 0
        _saved.expect(divides, "a stack does not divide its observation")
        scale = SCALES[_saved.integer(state, "scale", 0, len(SCALES) - 1)] if "scale" in state else None
        _saved.expect(not scale or geometry.dtype in FLOATS, "observations that are not floats have a scale")
        layout = _known_layout(geometry.shape, geometry.dtype.itemsize, depth, last_axis, scale)
        height, width = (_saved.integer(state, name, 1, layout.frame_size) for name in ("height", "width"))
        _saved.expect(height * width == layout.frame_size, "a frame's size does not match its observation")

        name = _saved.field(state, "codec", str)
        lanes = _saved.field(state, "counts", np.ndarray).size
        codecs = {codec.NAME: codec for codec in CODECS if codec.suits(height, width)}
        _saved.expect(name in codecs, f"{name!r} is not a codec for these frames")
        _saved.expect(0 < lanes <= _MAX_LANES, f"a log has {lanes:,} lanes")
        log = codecs[name](lanes, height, width)
        log.restore(state)
        return cls(layout, log)


class Shown(NamedTuple):
    """A segment at one moment. It can be read while another thread adds to the segment."""

    first: int
    rows: int
    ends: np.ndarray
    tracks: tuple[Track, ...]
    views: list[LogView]
    extents: list[Extent]
    is_open: bool


def _state(first: int, tracks: tuple[Track, ...], ends: np.ndarray) -> _saved.State:
    states = [track.state() for track in tracks]
    return (states[0] if len(states) == 1 else {"tracks": states}) | {"first": first, "ends": ends}


class Segment:
    """Transitions `first` to `first + rows`.

    An observation is the `layout.depth` frames of a lane before number `ends[row, side]`. The next column of
    `ends` gives the lane, and the one after it the track. Without the second, there is one track. Without
    both, the lane is the transition's number modulo the number of lanes.
    """

    is_open = False
    increments: tuple[Unread, ...] = ()  # while it is open: its first rows, as files

    def __init__(self, first: int, tracks: tuple[Track, ...], ends: np.ndarray, sides: int) -> None:
        self.first = first
        self.tracks = tracks
        self.ends = ends
        self.sides = sides
        self.rows = len(ends)

    def shown(self) -> Shown:
        views = [track.log.view for track in self.tracks]
        extents = extents_of(views)
        return Shown(self.first, self.rows, self.ends, self.tracks, views, extents, self.is_open)

    def read(self, geometry: Geometry) -> Segment:
        return self

    @property
    def size(self) -> int:
        return sum([track.log.size for track in self.tracks])

    def lanes(self, rows: np.ndarray) -> np.ndarray:
        """The lane of each of these rows."""
        if self.ends.shape[1] == self.sides:
            return (self.first + rows) % len(self.tracks[0].log.counts)
        return self.ends[rows, self.sides].astype(np.int64)

    def track_numbers(self, rows: np.ndarray) -> np.ndarray:
        if self.ends.shape[1] < self.sides + 2:
            return np.zeros(len(rows), np.int64)
        return self.ends[rows, self.sides + 1].astype(np.int64)

    def closed(self, start: int, stop: int, first: int | None = None) -> Segment:
        """A read-only copy of these rows, with no spare room and without what only earlier rows need.

        With `first`, its transitions are numbered from that.
        """
        rows = np.arange(start, stop)
        sides = self.sides
        first = self.first + start if first is None else first
        lanes = self.lanes(rows)
        owners = self.track_numbers(rows)
        tracks = list[Track]()
        ends = np.zeros((len(rows), sides + 2), np.uint16)
        ends[:, :sides] = self.ends[start:stop, :sides]
        ends[:, sides] = lanes
        for number, (layout, log) in enumerate(self.tracks):
            at: slice | np.ndarray = np.flatnonzero(owners == number) if len(self.tracks) > 1 else slice(None)
            if not len(lanes[at]):
                continue
            needed = np.maximum(log.counts - 1, 0) if start else None
            if needed is not None:
                np.minimum.at(needed, lanes[at], ends[at, 0].astype(np.int64) - layout.depth)
            log, lost = log.closed(needed)
            ends[at, :sides] -= lost.astype(np.uint16)[lanes[at], None]
            ends[at, -1] = len(tracks)
            tracks.append(Track(layout, log))
        if len(tracks) == 1:
            in_turn = np.array_equal(lanes, (first - start + rows) % len(tracks[0].log.counts))
            ends = ends[:, : sides + (not in_turn)].copy()
        return Segment(first, tuple(tracks), ends, sides)

    @cached_property
    def piece(self) -> Piece:
        """A closed segment, as it is saved."""
        return Piece(
            partial(_state, self.first, self.tracks, self.ends), {"first": self.first, "rows": self.rows}
        )

    @property
    def is_mapped(self) -> bool:
        """Whether its arrays are a file's."""
        return "piece" in vars(self) and self.piece.path is not None

    def memory(self) -> Counter[str]:
        parts = Counter(index=_OBJECT_BYTES * len(self.tracks))
        if not self.is_mapped:
            for track in self.tracks:
                parts.update(track.log.memory())
            parts["index"] += self.ends.nbytes
        return parts

    @classmethod
    def from_state(cls, state: _saved.State, geometry: Geometry) -> Segment:
        ends = _saved.array(state, "ends", np.uint16, None, None, written=False)
        sides = geometry.sides
        saved = _saved.field(state, "tracks", list) if "tracks" in state else [state]
        _saved.expect(0 < len(saved) <= MAX_TRACKS, f"a segment has {len(saved)} tracks")
        widths = (sides + 2,) if len(saved) > 1 else (sides, sides + 1)
        _saved.expect(len(ends) and ends.shape[1] in widths, f"'ends' has the shape {ends.shape}")
        tracks = tuple(Track.from_state(each, geometry) for each in saved)
        segment = cls(_saved.integer(state, "first", 0, 1 << 61), tracks, ends, sides)
        rows = np.arange(len(ends))
        lanes = segment.lanes(rows)
        owners = segment.track_numbers(rows)
        _saved.expect(owners.max() < len(tracks), "a transition is in a track that does not exist")
        for number, (layout, log) in enumerate(tracks):
            at = np.flatnonzero(owners == number) if len(tracks) > 1 else slice(None)
            _saved.expect(
                lanes[at].max(initial=0) < len(log.counts), "a transition is in a lane that does not exist"
            )
            obs = ends[at, 0]
            last = ends[at, sides - 1]
            valid = (obs >= layout.depth) & (obs <= last) & (last <= log.counts[lanes[at]])
            _saved.expect(valid.all(), "an observation refers to frames that do not exist")
        return segment


@dataclass(eq=False)
class Unread:
    """A closed segment whose file is read, and checked, only when it is first needed."""

    piece: Piece
    first: int
    rows: int
    segment: Segment | None = None
    is_open = False
    is_mapped = True
    increments = ()

    @classmethod
    def of(cls, piece: Piece) -> Unread:
        first = _saved.integer(piece.label, "first", 0, 1 << 61)
        rows = _saved.integer(piece.label, "rows", 1, 1 << 32)
        return cls(piece, first, rows)

    def memory(self) -> Counter[str]:
        return self.segment.memory() if self.segment else Counter(index=_OBJECT_BYTES // 4)

    def read(self, geometry: Geometry) -> Segment:
        if self.segment is None:
            state = self.piece.contents()
            try:
                segment = Segment.from_state(state, geometry)
                same = (segment.first, segment.rows) == (self.first, self.rows)
                _saved.expect(same, "it holds other transitions")
            except ValueError as error:
                raise ValueError(f"Cannot read {self.piece.path}. {error}") from error
            segment.piece = self.piece
            self.segment = segment
        return self.segment
