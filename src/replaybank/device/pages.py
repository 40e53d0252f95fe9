"""Laying out a page: all that one call sends to the device, in a single copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaybank import _core
from replaybank.device.backend import Backend, Block, Form, Launch, PagePart

# Floats may go straight into a matrix product, whose rounding can depend on their alignment.
_ALIGNMENT = 256
_MOVE_BLOCKS = 256
_MOVE_THREADS = 128
_RIDING_BYTES = 1 << 20  # of moves that go in a batch's page
_PAGE_BYTES = 16 << 20  # of moves in a page of their own
_SIZE = 2  # the column of a move
# From, to, the size, and 1 if it is from the host; or an array with those columns. An address below zero is
# the complement of an offset: into the page for a source, and into the launch's output for a target.
Moves = tuple[int, int, int, int] | np.ndarray


class Page:
    """First `reserve` everything, then `open` it and fill it, and then `send` it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._size = 0
        self._arrays: list[tuple[PagePart, np.ndarray]] = []
        self._moves: tuple[np.ndarray, int, int] | None = None  # with their place and that of their job
        self._delivered: list[Block] | None = None  # the arrays that the moves copy the parts to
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

    def move(
        self,
        moves: list[Moves],
        kept: object,
        job_at: int,
        outs: tuple[Form, ...] = (),
        parts: Sequence[PagePart] = (),
    ) -> None:
        """Copy memory before any other launch. Large amounts go now, in pages of their own.

        `job_at` is room for two int64 that was reserved earlier, at a place that does not vary. `parts` are
        those that `send` will be asked for: where it can, the same launch copies them out.
        """
        self._delivered = self._backend.new_arrays(parts) if parts else None
        own: list[Moves] = [
            (~part.at, block.address, block.size, 0)
            for part, block in zip(parts, self._delivered or (), strict=False)
        ]
        pieces, size = _core.plan_moves(moves + own)
        if size > _RIDING_BYTES and not outs:
            self._move_apart(_core.plan_moves(moves)[0], kept)
            pieces, size = _core.plan_moves(own)
        self._add_moves(pieces, size, job_at, outs)

    def _move_apart(self, pieces: np.ndarray, kept: object) -> None:
        ends = pieces[:, _SIZE].cumsum()
        for some in np.split(pieces, ends.searchsorted(range(_PAGE_BYTES, ends.max(initial=0), _PAGE_BYTES))):
            page = Page(self._backend)
            page._add_moves(*_core.plan_moves([some]), page.reserve(16), ())
            page.open()
            page.send((), kept)

    def _add_moves(self, pieces: np.ndarray, size: int, job_at: int, outs: tuple[Form, ...]) -> None:
        if size:
            self._moves = pieces, self.reserve(size), job_at
            self.launches.insert(0, Launch("move", _MOVE_BLOCKS, _MOVE_THREADS, 0, job_at, outs))

    def open(self) -> np.ndarray:
        """Its bytes, with the arrays and moves in place."""
        self._handle, page = self._backend.page(max(self._size, _ALIGNMENT))
        for (at, shape, dtype), array in self._arrays:
            np.ndarray(shape, dtype, page, at)[...] = array
        if self._moves is not None:
            _core.stage_moves(page, *self._moves)
        return page

    def send(self, parts: Sequence[PagePart], kept: object = None) -> tuple[list[Any], list[list[Any]]]:
        if self._delivered is None:
            return self._backend.send(self._handle, parts, self.launches, kept)
        _, results = self._backend.send(self._handle, (), self.launches, kept)
        return [block.owner for block in self._delivered], results
