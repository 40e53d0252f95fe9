"""Laying out a page: all that one call sends to the device, in a single copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaybank import _core
from replaybank.device.backend import Backend, Form, Launch, PagePart

# Floats may go straight into a matrix product, whose rounding can depend on their alignment.
_ALIGNMENT = 256
_MOVE_BLOCKS = 256
_MOVE_THREADS = 128
_MOVE_BYTES = 32 << 10  # the most for one block
_RIDING_BYTES = 1 << 20  # of moves that go in a batch's page
_PAGE_BYTES = 16 << 20  # of moves in a page of their own
FROM, TO, SIZE, IS_FROM_HOST = range(4)  # the columns of a list of moves


def _in_pieces(moves: np.ndarray) -> np.ndarray:
    if moves[:, SIZE].max() <= _MOVE_BYTES:
        return moves
    counts = -(-moves[:, SIZE] // _MOVE_BYTES)
    pieces = moves.repeat(counts, axis=0)
    done = _MOVE_BYTES * (np.arange(len(pieces)) - (counts.cumsum() - counts).repeat(counts))
    pieces[:, FROM] += done
    pieces[:, TO] += np.where(pieces[:, TO] < 0, -done, done)
    pieces[:, SIZE] = np.minimum(pieces[:, SIZE] - done, _MOVE_BYTES)
    return pieces


class Page:
    """First `reserve` everything, then `open` it and fill it, and then `send` it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._size = 0
        self._arrays: list[tuple[PagePart, np.ndarray]] = []
        self._moves: tuple[np.ndarray, int] | None = None
        self.launches: list[Launch] = []

    def reserve(self, size: int) -> int:
        at = self._size
        self._size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return at

    def add(self, array: np.ndarray, dtype: np.dtype | None = None) -> PagePart:
        dtype = array.dtype if dtype is None else dtype
        part = PagePart(self.reserve(array.size * dtype.itemsize), array.shape, dtype)
        self._arrays.append((part, array))
        return part

    def move(self, moves: np.ndarray, kept: object, job_at: int, outs: tuple[Form, ...] = ()) -> None:
        """Copy memory before any other launch. Large amounts go now, in pages of their own.

        `job_at` is room for two int64 that was reserved earlier, at a place that does not vary.
        """
        moves = _in_pieces(moves)
        sizes = (moves[:, SIZE] + 8) * moves[:, IS_FROM_HOST]
        if (size := int(sizes.sum())) <= _RIDING_BYTES:
            self._add_moves(moves, size, job_at, outs)
            return
        cuts = sizes.cumsum().searchsorted(np.arange(_PAGE_BYTES, size, _PAGE_BYTES))
        for some, some_sizes in zip(np.split(moves, cuts), np.split(sizes, cuts), strict=True):
            page = Page(self._backend)
            page._add_moves(some, int(some_sizes.sum()), page.reserve(16), ())
            page.open()
            page.send((), kept)

    def _add_moves(self, moves: np.ndarray, size: int, job_at: int, outs: tuple[Form, ...]) -> None:
        self._moves = moves, self.reserve(24 * len(moves) + size)
        self._job_at = job_at
        self.launches.insert(0, Launch("move", _MOVE_BLOCKS, _MOVE_THREADS, 0, job_at, outs))

    def open(self) -> np.ndarray:
        """Its bytes, with the arrays and moves in place."""
        self._handle, page = self._backend.page(max(self._size, _ALIGNMENT))
        for (at, shape, dtype), array in self._arrays:
            np.ndarray(shape, dtype, page, at)[...] = array
        if self._moves is not None:
            moves, at = self._moves
            np.ndarray(2, np.int64, page, self._job_at)[:] = at, len(moves)
            _core.stage_moves(moves, page, at)
        return page

    def send(self, parts: Sequence[PagePart], kept: object = None) -> tuple[list[Any], list[list[Any]]]:
        return self._backend.send(self._handle, parts, self.launches, kept)
