"""Finding and decoding the observations in given slots, across segments."""

import numpy as np

from replaybank.codec.machine import array_at, kernel
from replaybank.codec.reader import Reader
from replaybank.storage.base import Ring
from replaybank.storage.layout import as_bytes
from replaybank.storage.segment import Segment

_OUTSIDE = -1


@kernel
def _locate(
    slots: np.ndarray,
    later_slots: np.ndarray,
    envs: np.ndarray,
    first_side: int,
    count: int,
    ring: tuple[int, int, int],
    table: np.ndarray,
    runs: np.ndarray,
) -> int:
    """Fill `runs` as the reader takes them. Gives the number of slots never written, or _OUTSIDE."""
    rows, n_envs, sides = ring
    newest, unwritten = (count - 1) % rows, 0
    for item in range(len(runs)):
        for side in range(runs.shape[1]):
            slot, env = later_slots[item] if side else slots[item], envs[item]
            if not (-rows <= slot < rows and 0 <= env < n_envs):
                return _OUTSIDE
            slot += rows if slot < 0 else 0
            row = count - 1 - (newest - slot) - (rows if slot > newest else 0)
            if row < 0:
                runs[item, side, 0] = -1
                unwritten += 1
                continue
            number, span = 0, len(table)
            while span > 1:  # a binary search with no branch to mispredict
                half = span // 2
                number += half * (table[number + half, 0] <= row)
                span -= half
            ends = array_at(table[number, 1], table[number, 2], np.uint16)
            runs[item, side, 0], runs[item, side, 1] = number, env
            runs[item, side, 2] = ends[((row - table[number, 0]) * n_envs + env) * sides + first_side + side]
    return unwritten


def _entry(segment: Segment) -> tuple[int, int, int]:
    return segment.first, segment.ends.ctypes.data, segment.ends.size


class Lookup:
    """Reads from a fixed list of segments, which it keeps alive. Only the last may still grow."""

    def __init__(self, ring: Ring, segments: list[Segment]) -> None:
        self._ring, self._segments = ring, list(segments)
        self._dimensions, self._size = (ring.rows, ring.n_envs, ring.sides), ring.obs_bytes
        self._reader = Reader([segment.log for segment in segments])
        self._table = np.array([_entry(segment) for segment in segments], np.int64)
        self._newest_ends = segments[-1].ends
        self._interleaved = {
            layout: np.array([segment.layout == layout for segment in segments])
            for layout in {segment.layout for segment in segments if segment.layout.last_axis}
        }

    def locate(self, slots: list[np.ndarray], envs: np.ndarray, first_side: int) -> tuple[np.ndarray, int]:
        """The runs of frames for one array of slots, or two; and how many of them were never written."""
        newest = self._segments[-1]
        if newest.ends is not self._newest_ends:
            self._table[-1], self._newest_ends = _entry(newest), newest.ends
        if not (len(slots[0]) == len(slots[-1]) == len(envs) and first_side + len(slots) <= self._ring.sides):
            raise IndexError("The store needs one environment for each slot, and a side that it keeps.")
        runs, count = np.empty((len(envs), len(slots), 3), np.int64), newest.first + newest.rows
        unwritten = _locate(slots[0], slots[-1], envs, first_side, count, self._dimensions, self._table, runs)
        if unwritten == _OUTSIDE:
            raise IndexError(
                f"Index out of range for {self._ring.rows} rows of {self._ring.n_envs} environments."
            )
        return runs, unwritten

    def read(self, slots: list[np.ndarray], envs: np.ndarray, first_side: int) -> list[np.ndarray]:
        """The observations in each array of slots."""
        runs, unwritten = self.locate(slots, envs, first_side)
        out, begin, stride = self._reader.read(runs, self._size, slots[0].argsort())
        shape, dtype = (len(envs), *self._ring.shape), self._ring.dtype
        sides = [np.ndarray(shape, dtype, out, begin + side * stride) for side in range(len(slots))]
        if unwritten or self._interleaved:
            for observations, numbers in zip(sides, runs[:, :, 0].T, strict=True):
                observations[numbers < 0] = 0
                for layout, has_layout in self._interleaved.items():
                    layout.join(as_bytes(observations), np.flatnonzero(has_layout[numbers]))
        return sides
