"""A list of segments as something to read from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from replaybank import _saved
from replaybank._core import set_together
from replaybank.storage.base import Compressed, Geometry, Order, Pending
from replaybank.storage.lookup import Lookup
from replaybank.storage.piece import Piece
from replaybank.storage.plain import copied_into
from replaybank.storage.segment import Segment, Shown, Unread


class Segments:
    """Consecutive segments. If the last is open, `newest` is the part of it that may be read.

    While none of its arrays moves, the store only updates `count` and `extents`.
    Call its methods on one thread at a time.
    """

    def __init__(
        self, geometry: Geometry, each: tuple[Segment | Unread, ...], newest: Shown | None = None
    ) -> None:
        self.geometry = geometry
        self.each = each
        self.newest = newest
        last = newest or (each[-1] if each else None)
        self.count = 0 if last is None else last.first + last.rows
        self.extents = newest.extents if newest else []
        self._firsts = np.array([segment.first for segment in each], np.int64)
        self._lookup: Lookup | None = None
        self._is_missing = np.append(np.ones(len(each), bool), False)  # from the lookup
        self.is_complete = False  # whether the lookup has every segment

    def has_tracks_of(self, newest: Shown) -> bool:
        return self.newest is not None and self.newest.tracks is newest.tracks

    def advance(self, newest: Shown) -> None:
        """The open segment has grown, and has the same tracks."""
        set_together(self, newest=newest, extents=newest.extents, count=newest.first + newest.rows)

    def lookup(self, places: np.ndarray) -> Lookup | None:
        """What finds these places, or None if they need no segment."""
        if not self.is_complete:
            wanted = self._firsts.searchsorted(places >> 1, "right") - 1
            if self._is_missing[wanted].any():
                self._build(np.unique(wanted[wanted >= 0]).tolist())
        if self.newest is not None and self.newest.extents is not self.extents:
            self.newest = self.newest._replace(rows=self.count - self.newest.first, extents=self.extents)
        lookup = self._lookup
        newest = self.newest
        if lookup is not None and newest is not None and newest is not lookup.segments[-1]:
            lookup.advance(newest)
        return lookup

    def _build(self, wanted: list[int]) -> None:
        for number in wanted:
            self.each[number].read(self.geometry)
        ready = [segment.segment if isinstance(segment, Unread) else segment for segment in self.each]
        shown = [each.shown() for each in ready if each is not None and not each.is_open]
        self._lookup = Lookup(self.geometry, [*shown, self.newest] if self.newest else shown)
        self._is_missing[:-1] = [each is None for each in ready]
        self.is_complete = None not in ready

    def fetch(self, places: np.ndarray, order: Order = False) -> Pending:
        if lookup := self.lookup(places):
            return partial(lookup.read, *lookup.locate(places, order, self.count))
        shape = (len(places), *self.geometry.shape)
        dtype = self.geometry.dtype
        return partial(copied_into, [np.zeros(shape, dtype) for _ in range(places.shape[1])])

    def decoded(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Each side of these transitions."""
        return self.fetch(2 * numbers[:, None] + np.arange(self.geometry.sides), True)(1)

    def runs(self, numbers: np.ndarray) -> Iterator[tuple[Segment, np.ndarray]]:
        """These transitions in order, as a segment and some rows of it at a time."""
        owners = self._firsts.searchsorted(numbers, "right") - 1
        cuts = (np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist()
        for start, stop in zip([0, *cuts], [*cuts, len(numbers)], strict=True):
            segment = self.each[owners[start]].read(self.geometry)
            yield segment, numbers[start:stop] - segment.first


@dataclass
class Coded(Compressed):
    """The observations of these transitions, in closed segments.

    There may be more `numbers` than a store is asked to add. It then gets the others ready too.
    """

    source: Segments
    numbers: np.ndarray
    is_copy: bool = False  # then no frame may come along that these transitions do not show

    def decoded(self, size: int) -> list[np.ndarray]:
        return self.source.decoded(self.numbers[:size])


def restored(state: _saved.State, geometry: Geometry, oldest: int, count: int) -> Segments:
    """The segments of a saved store, which must hold the transitions from `oldest` to `count`."""

    def opened(saved: _saved.State | Piece) -> Segment | Unread:
        if not isinstance(saved, Piece):
            return Segment.from_state(saved, geometry)
        return Unread.of(saved) if saved.path else Unread.of(saved).read(geometry)

    segments = tuple(map(opened, _saved.field(state, "segments", list)))
    starts = [segment.first for segment in segments] + [count]
    joined = all(each.first + each.rows == start for each, start in zip(segments, starts[1:], strict=True))
    _saved.expect(joined and starts[0] <= oldest, "the segments do not cover the transitions")
    return Segments(geometry, segments)
