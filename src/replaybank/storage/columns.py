"""What is kept with each transition besides its observations: a column for each reward, action and field."""

from __future__ import annotations

from math import prod
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from replaybank import _core, _saved
from replaybank._core import set_together
from replaybank.storage import circular, packed
from replaybank.storage.circular import runs
from replaybank.storage.piece import Live

_REWARD = np.dtype(np.float32)


class Overwritten(KeyError):
    """A column's file no longer has the row that was asked for."""

    def __init__(self, number: object, path: Path | None = None) -> None:
        super().__init__(
            f"The bank's writer has since replaced the row of transition {number} in {path}. Read from a "
            "bank opened with readonly=True, and take its ids or episodes again; or pause the writer."
            if path
            else number  # the message, when it is unpickled
        )


class Damaged(ValueError):
    """A row in a column's file does not match its checksum."""


class Column:
    """Values of `dtype`. Transition `n` is in slot `n % capacity`. Hold the ring's lock to use it.

    The slots lie in blocks. Each is allocated when it is first written, and has the narrowest packing that
    holds its values exactly. One that is lent as an array has the type `kept`, and is not packed.

    :param is_whole: have one block, as a flush and the core's samplers need
    :param packings: the set of those that may be used
    """

    is_plain = True  # whether `take` only reads `blocks`, so that the core may do so itself
    is_lent = False  # whether a user holds `array`, and may write to it at any time
    array: np.ndarray = property(attrgetter("blocks.array"))  # type: ignore[assignment]  # of a whole one

    def __init__(
        self,
        capacity: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        is_whole: bool = False,
        packings: int = packed.EVERY,
    ) -> None:
        self.capacity = capacity
        self.shape = shape
        self.dtype = self.kept = dtype
        self._is_whole = is_whole
        self._packings = packings
        self.clear()

    def _new_blocks(self) -> _core.Blocks:
        shift = packed.ONE_BLOCK if self._is_whole else packed.block_shift(self._row_bytes)
        blocks = _core.Blocks(self.capacity, self.shape, self.kept, shift, self._packings)
        if self._is_whole:
            narrowest = next(iter(blocks.row_sizes()))
            blocks.set_block(0, narrowest, blocks.empty_block(narrowest, self.capacity), 0)
        return blocks

    @property
    def _row_bytes(self) -> int:
        return prod(self.shape) * self.kept.itemsize

    def _arrays(self) -> list[np.ndarray]:
        return [array for _, array in self.blocks.blocks() if array is not None]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    def fits(self, dtype: np.dtype) -> bool:
        """Whether its packings show that every value is one of this type."""
        held = [packed.value_type(packing, self.kept) for packing, x in self.blocks.blocks() if x is not None]
        return all(np.can_cast(each, dtype) for each in held)

    def fitted(self, values: Any, count: int) -> Any:
        """The values, in a type that `kept` holds. One of whole numbers is widened if they need that."""
        values = np.asarray(values)
        if not self.is_plain or _core.fits(values, self.kept):
            return values
        if self.kept.kind != "f" and self.kept != self.dtype:
            self.as_array(np.promote_types(self.kept, self.dtype), count)
        return values.astype(self.kept)

    def prepare_update(self, numbers: np.ndarray, values: np.ndarray) -> None:
        """Do the part of `update` that may fail, without changing what can be read."""
        self.blocks.make_room(numbers % self.capacity, values)

    def update(self, numbers: np.ndarray, values: np.ndarray) -> None:
        """It must follow `prepare_update` with the same arguments."""
        self.blocks.put(numbers % self.capacity, values)

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The values of these transitions. `slots` is `numbers % capacity`."""
        return self.blocks.take(slots).astype(self.dtype, copy=False)

    def fill(self, source: Column, count: int) -> None:
        """Take the rows of another column, of which `count` have been written."""
        for numbers in runs(max(count - self.capacity, 0), count, self._row_bytes, self.capacity):
            values = self.fitted(source.take(numbers, numbers % self.capacity), count)
            self.prepare_update(numbers, values)
            self.update(numbers, values)

    def as_array(self, dtype: np.dtype, count: int) -> np.ndarray:
        """From now on, keep it as one plain array of this type. `count` entries have been written."""
        if self._packings or self.kept != dtype:
            array = np.zeros((self.capacity, *self.shape), dtype)  # Unwritten slots still take no memory.
            for slots in runs(0, min(count, self.capacity), self._row_bytes, self.capacity):
                array[slots] = self.blocks.take(slots)
            self.hold(array)
        return self.array

    def hold(self, array: np.ndarray) -> None:
        """From now on, keep it in this plain array."""
        blocks = _core.Blocks(self.capacity, self.shape, array.dtype, packed.ONE_BLOCK, 0)
        blocks.set_block(0, packed.PLAIN, array, self.capacity)
        set_together(self, blocks=blocks, kept=array.dtype, _is_whole=True, _packings=0)

    def grow(self, capacity: int, count: int) -> None:
        """Have at least so many slots. The `count` entries so far have not wrapped round."""
        self.blocks.grow(capacity)
        self.capacity = max(capacity, self.capacity)

    def clear(self) -> None:
        self.blocks = self._new_blocks()

    def slot_arrays(self) -> list[circular.SlotArray]:
        return [circular.SlotArray(self.array)] if self._is_whole and not self.is_lent else []

    def state(self, count: int) -> _saved.State | Live:
        return packed.state(self.blocks.blocks(), self.blocks.block_rows, min(count, self.capacity))

    def restore(self, state: _saved.State, count: int) -> None:
        saved = packed.Saved(state, min(count, self.capacity), self.shape, self.dtype)
        if saved.dtype != self.kept:  # A program gave an SB3 buffer an array of another type.
            set_together(self, kept=saved.dtype, _is_whole=True, _packings=0)
        blocks = self._new_blocks()
        saved.put_into(blocks, self.capacity)
        self.blocks = blocks


class Rewards(Column):
    """float32 rewards. They take one byte each while all are small whole numbers, as in most games."""

    def __init__(self, capacity: int, shape: tuple[int, ...] = ()) -> None:
        super().__init__(capacity, shape, _REWARD, is_whole=True, packings=packed.only("int8"))

    def restore(self, state: _saved.State, count: int) -> None:
        super().restore(state, count)
        _saved.expect(self.kept == _REWARD, "its rewards are not float32 or int8")
