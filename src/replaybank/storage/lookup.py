"""Finding and decoding the observations at given places, across segments."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import address_of, array_at, clear, inline, kernel
from replaybank.codec.reader import Output, Reader
from replaybank.codec.threads import in_parts
from replaybank.storage.base import Geometry, Order
from replaybank.storage.layout import Layout, as_bytes
from replaybank.storage.scaling import widen
from replaybank.storage.segment import Shown

_OUTSIDE = -1
_FIRST, _ROWS, _ENDS, _WIDTH, _LOG, _LANES = range(6)


@inline
def _sort_roughly(places: np.ndarray, low: int, high: int, order: np.ndarray) -> None:
    """A counting sort, into as many buckets as there are items. `order[1]` is scratch space."""
    items, ends = len(places), order[1]
    scale = items / (high - low + 1)
    clear(ends, 0, 8 * items)
    for turn in range(2):
        for item in range(items):
            bucket = min(int(max(places[item, 0] - low, 0) * scale), items - 1)
            if turn:
                order[0, ends[bucket]] = item
            ends[bucket] += 1
        total = 0
        for bucket in range(items):
            ends[bucket], total = total, total + ends[bucket]


@kernel
def _locate(places: np.ndarray, sides: int, table: np.ndarray, runs: np.ndarray, order: np.ndarray) -> int:
    """Fill `runs` as the reader takes them. Gives the number of places that are nowhere, or _OUTSIDE.

    `order[0]` becomes the items by age. Neighbours in time look alike, and share what is in the cache.
    """
    blanks = 0
    for item in range(len(places)):
        for column in range(places.shape[1]):
            place = places[item, column]
            if place < 0:
                runs[item, column, 0] = -1
                blanks += 1
                continue
            number, side = place >> 1, place & 1
            found, span = 0, len(table)
            while span > 1:  # a binary search with no branch to mispredict
                half = span // 2
                found += half * (table[found + half, _FIRST] <= number)
                span -= half
            row, width = number - table[found, _FIRST], table[found, _WIDTH]
            if not (0 <= row < table[found, _ROWS] and side < sides):
                return _OUTSIDE
            ends = array_at(table[found, _ENDS] + 2 * row * width, width, np.uint16)
            runs[item, column, 0] = table[found, _LOG] + (ends[sides + 1] if width > sides + 1 else 0)
            runs[item, column, 1] = ends[sides] if width > sides else number % table[found, _LANES]
            runs[item, column, 2] = ends[side]
    _sort_roughly(places, 2 * table[0, _FIRST], 2 * (table[-1, _FIRST] + table[-1, _ROWS]), order)
    return blanks


def compile_kernel() -> None:
    places, table = np.zeros((0, 1), np.int64), np.zeros((1, _LANES + 1), np.int64)
    _locate(places, 1, table, np.zeros((0, 1, 3), np.int64), np.zeros((2, 0), np.int64))


def _entry(segment: Shown) -> tuple[int, int, int, int]:
    return segment.first, segment.rows, address_of(segment.ends), segment.ends.shape[1]


class Located(NamedTuple):
    reader: Reader
    runs: np.ndarray  # as it takes them
    blanks: int  # the number of places that are nowhere
    order: np.ndarray | None


class Lookup:
    """Reads from a fixed list of segments, which it keeps alive. Only the last may still grow."""

    def __init__(self, geometry: Geometry, segments: Sequence[Shown]) -> None:
        self.geometry, self.segments = geometry, list(segments)
        self.tracks = [track for segment in segments for track in segment.tracks]
        self.reader = Reader([view for segment in segments for view in segment.views])
        logs = accumulate((len(segment.tracks) for segment in segments), initial=0)
        self._table = np.array(
            [
                (*_entry(each), log, len(each.tracks[0].log.counts))
                for each, log in zip(segments, logs, strict=False)
            ],
            np.int64,
        )
        # For each layout, which logs have it. The extra entry is for places that are nowhere.
        self._layouts = {
            layout: np.array([track.layout == layout for track in self.tracks] + [False])
            for layout in {track.layout for track in self.tracks}
        }
        self._is_verbatim = not any(layout.last_axis or layout.scale for layout in self._layouts)

    def advance(self, newest: Shown) -> None:
        """The last segment has grown, and has the same tracks."""
        if newest.ends is not self.segments[-1].ends:
            self._table[-1, :_LOG] = _entry(newest)
        self._table[-1, _ROWS], self.reader = newest.rows, self.reader.renewed(newest.views)
        self.segments[-1] = newest

    def locate(self, places: np.ndarray, order: Order = False) -> Located:
        runs, by_age = np.empty((*places.shape, 3), np.int64), np.empty((2, len(places)), np.int64)
        blanks = _locate(places, self.geometry.sides, self._table, runs, by_age)
        if blanks == _OUTSIDE:
            raise IndexError("The store does not hold an observation that was asked for.")
        turns = by_age[0] if order is False else None if order is True else order
        return tuple.__new__(Located, (self.reader, runs, blanks, turns))  # half the time of Located(...)

    def decode(self, located: Located, threads: int, into: Output | None = None) -> list[np.ndarray]:
        """It needs no lock."""
        (reader, runs, blanks, order), geometry, unscaled = located, self.geometry, located.runs
        if not self._is_verbatim:
            scaled = [has_it[runs[:, :, 0]] for layout, has_it in self._layouts.items() if layout.scale]
            unscaled = _without(runs, np.logical_or.reduce(scaled)) if scaled else runs
        out, begin, stride = reader.read(unscaled, geometry.obs_bytes, order, threads, into)
        shape, sides = (len(runs), *geometry.shape), []
        for side in range(runs.shape[1]):
            sides.append(np.ndarray(shape, geometry.dtype, out, begin + side * stride))
        if blanks:
            for observations, numbers in zip(sides, runs[:, :, 0].T, strict=True):
                observations[numbers < 0] = 0
        if not self._is_verbatim and len(runs):
            for layout, has_it in self._layouts.items():
                _restore(
                    layout, reader, runs, has_it[runs[:, :, 0]], order, list(map(as_bytes, sides)), threads
                )
        return sides


def _without(runs: np.ndarray, unwanted: np.ndarray) -> np.ndarray:
    runs = runs.copy()
    runs[unwanted, 0] = -1
    return runs


def _restore(
    layout: Layout,
    reader: Reader,
    runs: np.ndarray,
    mine: np.ndarray,
    order: np.ndarray | None,
    sides: list[np.ndarray],
    threads: int,
) -> None:
    """Undo `layout.split` where `mine` is set. Scaled observations are smaller, so they are read apart."""
    stacks = sides
    if layout.scale:
        out, begin, stride = reader.read(_without(runs, ~mine), layout.stack_size, order, threads)
        shape = len(runs), layout.stack_size
        stacks = [np.ndarray(shape, np.uint8, out, begin + n * stride) for n in range(len(sides))]

    def finish(items: np.ndarray) -> None:
        for side, (stored, observations) in enumerate(zip(stacks, sides, strict=True)):
            rows = items[mine[items, side]]
            layout.join(stored, rows)
            if layout.scale:
                widen(stored, rows, layout.scale, observations)

    if layout.scale or layout.last_axis:
        in_parts(finish, np.flatnonzero(mine.any(axis=1)), len(sides) * sides[0].shape[1], threads)
