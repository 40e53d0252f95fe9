"""What is kept with each transition besides its observations: one array for each reward, action and field."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank import _core, _saved
from replaybank.storage import circular
from replaybank.storage.piece import Live

_REWARD = np.dtype(np.float32)
_SMALL_REWARD = np.dtype(np.int8)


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


def blocks(start: int, stop: int, row_bytes: int, capacity: int) -> Iterator[np.ndarray]:
    """The numbers from `start` to `stop`, in runs of a few megabytes that do not wrap round the ring."""
    while start < stop:
        end = min(start + max((8 << 20) // row_bytes, 1), stop, start - start % capacity + capacity)
        yield np.arange(start, end)
        start = end


class Column:
    """Values of `dtype`, in an `array` that may have a narrower one. Transition `n` is at `n % capacity`."""

    is_plain = True  # whether `take` only reads `array`, so that the core may do so itself
    is_lent = False  # whether a user holds `array`, and may write to it at any time

    def __init__(self, capacity: int, shape: tuple[int, ...], dtype: np.dtype, kept: np.dtype | None = None):
        self.capacity = capacity
        self.shape = shape
        self.dtype = dtype
        self.array = np.zeros((capacity, *shape), dtype if kept is None else kept)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def fitted(self, values: Any, count: int) -> Any:
        """The values, in a type that `array` holds. One of whole numbers is widened if they need that."""
        values = np.asarray(values)
        if not self.is_plain or _core.fits(values, self.array.dtype):
            return values
        if self.array.dtype.kind != "f":
            self.keep_as(np.promote_types(self.array.dtype, self.dtype), count)
        return values.astype(self.array.dtype)

    def prepare_update(self, numbers: np.ndarray, values: np.ndarray) -> None:
        """Do the part of `update` that may fail, without changing what can be read. `numbers` rise."""

    def update(self, numbers: np.ndarray, values: np.ndarray) -> None:
        self.array[numbers % self.capacity] = values

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The values of these transitions. `slots` is `numbers % capacity`."""
        return _core.take_rows(self.array, slots, self.dtype)

    def keep_as(self, dtype: np.dtype, count: int) -> None:
        """Change the dtype of `array`, of which `count` entries have been written."""
        if self.array.dtype != dtype:
            array = np.zeros(self.array.shape, dtype)  # so that unwritten slots still take no memory
            array[:count] = self.array[:count]
            self.array = array

    def grow(self, capacity: int, count: int) -> None:
        """Have at least so many slots. The `count` entries so far have not wrapped round."""
        array = circular.grown(self.array, capacity, count)
        vars(self).update(array=array, capacity=len(array))

    def clear(self) -> None:
        self.array = np.zeros(self.array.shape, self.array.dtype)

    def slot_arrays(self) -> list[circular.SlotArray]:
        return [] if self.is_lent else [circular.SlotArray(self.array)]

    def state(self, count: int) -> _saved.State | Live:
        return {"values": self.array[:count]}

    def restore(self, state: _saved.State, count: int) -> None:
        saved = _saved.field(state, "values", np.ndarray)
        _saved.expect(saved.dtype.kind in "biuf", "a column does not hold numbers")
        self.keep_as(saved.dtype, 0)
        self.array = circular.restored(state, "values", self.array, count)


class Rewards(Column):
    """float32 rewards. They take one byte each while all are small whole numbers, as in most games."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, (), _REWARD, _SMALL_REWARD)

    def restore(self, state: _saved.State, count: int) -> None:
        super().restore(state, count)
        _saved.expect(self.array.dtype in (_REWARD, _SMALL_REWARD), "its rewards are not float32 or int8")
