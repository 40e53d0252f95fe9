"""The packings of a column's blocks, and their saved form. `cpp/storage/packing.h` has the arithmetic."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from replaybank import _core, _saved
from replaybank._core import PACKINGS
from replaybank.storage import circular

PLAIN = 0
EVERY = (1 << len(PACKINGS)) - 1  # A set of packings has a bit for each.
ONE_BLOCK = 40  # as a power of two, more slots than any column has
_BLOCK_BYTES = 1 << 20  # before packing
# For the packings that NumPy has no type for: one that holds their values.
_VALUE_TYPES = {"bits": "bool", "bfloat16": "float32"}


def only(name: str) -> int:
    return 1 << PACKINGS.index(name)


def block_shift(row_bytes: int) -> int:
    """The slots of a block, as a power of two."""
    return max((_BLOCK_BYTES // max(row_bytes, 1)).bit_length() - 1, 0)


def value_type(packing: int, plain: np.dtype) -> np.dtype:
    name = PACKINGS[packing]
    return plain if packing == PLAIN else np.dtype(_VALUE_TYPES.get(name, name))


def block_of(values: np.ndarray) -> tuple[int, np.ndarray]:
    """The narrowest packing of some rows, and their array in that."""
    blocks = _core.Blocks(len(values), values.shape[1:], values.dtype, ONE_BLOCK, EVERY)
    slots = np.arange(len(values))
    blocks.set_block(0, packing := blocks.narrowest(values), blocks.empty_block(packing, len(values)), 0)
    blocks.put(slots, values)
    return packing, blocks.array


def _block_state(packing: int, array: np.ndarray | None, rows: int) -> _saved.State | None:
    if array is None:
        return None
    name = PACKINGS[packing]
    return {"values": array[:rows]} | ({"packing": name} if name in _VALUE_TYPES else {})


def state(blocks: Sequence[tuple[int, np.ndarray | None]], block_rows: int, written: int) -> _saved.State:
    """That of a column's first `written` slots, given each block's packing and array."""
    starts = range(0, max(written, 1), block_rows)
    saved = [_block_state(*block, written - start) for block, start in zip(blocks, starts, strict=False)]
    if len(starts) == 1 and saved and saved[0] is not None:
        return saved[0]
    return {"blocks": saved + [None] * (len(starts) - len(saved)), "block_rows": block_rows}


class _Block(NamedTuple):
    start: int
    rows: int
    packing: str | None  # None if the array's dtype says it all
    state: _saved.State


class Saved:
    """A column's `state`, checked. `dtype` is the column's, or that of a saved array which it cannot hold."""

    def __init__(self, state: _saved.State, written: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._shape = shape
        self._step = max(written, 1)
        self.dtype = dtype
        listed = [state]
        if isinstance(state, dict) and "blocks" in state:
            self._step = _saved.integer(state, "block_rows", 1, 1 << 48)
            listed = _saved.field(state, "blocks", list)
        starts = range(0, max(written, 1), self._step)
        _saved.expect(len(listed) == len(starts), "a column does not have a block for each slot")
        self._blocks = [
            self._checked(each, start, min(self._step, written - start))
            for start, each in zip(starts, listed, strict=True)
            if each is not None or listed[0] is state
        ]

    def _checked(self, state: _saved.State, start: int, rows: int) -> _Block:
        values = _saved.field(state, "values", np.ndarray)
        _saved.expect(values.dtype.kind in "biuf", "a column does not hold numbers")
        if "packing" in state:
            return _Block(start, rows, _saved.field(state, "packing", str), state)
        _saved.array(state, "values", values.dtype, rows, *self._shape, written=False)
        if not np.can_cast(values.dtype, self.dtype):
            _saved.expect(self._step >= rows and not start, "a column's blocks differ in type")
            self.dtype = values.dtype
        return _Block(start, rows, None, state)

    def _packing(self, block: _Block, blocks: _core.Blocks) -> int | None:
        """Which of these blocks' packings a saved one has."""
        dtype = block.state["values"].dtype
        name = block.packing or ("plain" if dtype == self.dtype else dtype.name)
        return next((each for each in blocks.row_sizes() if PACKINGS[each] == name), None)

    def _pieces(self, block: _Block) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Its slots and their values, a few at a time."""
        values = block.state["values"]
        source = None
        if block.packing is not None:
            source = _core.Blocks(max(block.rows, 1), self._shape, self.dtype, ONE_BLOCK, EVERY)
            packing = self._packing(block, source)
            _saved.expect(packing is not None, "a column has a packing that its type cannot have")
            self._adopt(block._replace(start=0), packing or PLAIN, source, max(block.rows, 1))
        step = 1 << block_shift(prod(self._shape) * self.dtype.itemsize)
        for start in range(0, block.rows, step):
            rows = np.arange(start, min(start + step, block.rows))
            yield block.start + rows, source.take(rows) if source else values[rows].astype(self.dtype)

    @staticmethod
    def _adopt(block: _Block, packing: int, blocks: _core.Blocks, capacity: int) -> None:
        zeros = blocks.empty_block(packing, min(blocks.block_rows, capacity - block.start))
        array = circular.restored(block.state, "values", zeros, block.rows)
        blocks.set_block(block.start // blocks.block_rows, packing, array, block.rows)

    def put_into(self, blocks: _core.Blocks, capacity: int) -> None:
        """Fill new blocks. They take over each array that they would have made too."""
        is_alike = self._step == blocks.block_rows
        for block in self._blocks:
            packing = self._packing(block, blocks)
            is_only = len(self._blocks) == 1 and not block.start and block.rows <= blocks.block_rows
            if packing is not None and (is_alike or is_only):
                self._adopt(block, packing, blocks, capacity)
                continue
            for slots, values in self._pieces(block):
                blocks.make_room(slots, values)
                blocks.put(slots, values)
