"""Laying out a page: all that one call sends to the device, in a single copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaybank import _core
from replaybank.device.backend import Backend, Form, Launch, PagePart

_MOVE_BLOCKS = 256
_MOVE_THREADS = 128
_RIDING_BYTES = 1 << 20  # of moves that go in a batch's page
_PAGE_BYTES = 16 << 20  # of moves in a page of their own
_SIZE = 2  # the column of a move
# From, to, the size, and 1 if it is from the host; or an array with those columns. An address below zero is
# the complement of an offset: into the page for a source, and into the launch's output for a target.
Moves = tuple[int, int, int, int] | np.ndarray
_NO_PIECES = _core.pieces_of([])
_new_part = _core.maker_of_three(PagePart, ())


class Page(_core.PageLayout):
    """First `reserve` or `add` everything, then `open` it and fill the rest, and then `send` it."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(_new_part)
        self._backend = backend
        self._delivered: list[Any] = []  # the arrays that the moves copy the parts to
        self.launches: list[Launch] = []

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
        self._delivered, addresses = self._backend.new_arrays(parts)
        pieces = _core.pieces_of(moves) if moves else _NO_PIECES
        if not outs and _core.staged_size(pieces) > _RIDING_BYTES:
            self._move_apart(pieces, kept)
            pieces = _NO_PIECES
        self._launch_moves(pieces, list(parts) if addresses else [], addresses, job_at, outs)

    def _move_apart(self, pieces: np.ndarray, kept: object) -> None:
        ends = pieces[:, _SIZE].cumsum()
        for some in np.split(pieces, ends.searchsorted(range(_PAGE_BYTES, ends.max(initial=0), _PAGE_BYTES))):
            page = Page(self._backend)
            page._launch_moves(some, [], [], page.reserve(16), ())
            page.open()
            page.send((), kept)

    def _launch_moves(
        self,
        pieces: np.ndarray,
        parts: list[PagePart],
        addresses: list[int],
        job_at: int,
        outs: tuple[Form, ...],
    ) -> None:
        if self.add_moves(pieces, parts, addresses, job_at):
            self.launches.insert(0, Launch("move", _MOVE_BLOCKS, _MOVE_THREADS, 0, job_at, outs))

    def open(self) -> np.ndarray:
        """Its bytes, with the arrays and moves in place."""
        self._handle, page = self._backend.page(self.size)
        self.fill(page)
        return page

    def send(self, parts: Sequence[PagePart], kept: object = None) -> tuple[list[Any], list[list[Any]]]:
        if not self._delivered:
            return self._backend.send(self._handle, parts, self.launches, kept)
        return self._delivered, self._backend.send(self._handle, (), self.launches, kept)[1]
