"""Arrays in which entry `n` lies at `n % len(array)`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaybank import _saved


class SlotArray(NamedTuple):
    """An array whose old entries change only when their owner says so. A flush relies on that."""

    array: np.ndarray
    unsettled: np.ndarray = np.zeros(0, np.int64)  # the transitions whose entries the next adds may change
    version: object = 0  # changes when any entry may have


def runs(start: int, stop: int, row_bytes: int, capacity: int) -> Iterator[np.ndarray]:
    """The numbers from `start` to `stop`, in runs of a few megabytes that do not wrap round the ring."""
    while start < stop:
        end = min(start + max((8 << 20) // max(row_bytes, 1), 1), stop, start - start % capacity + capacity)
        yield np.arange(start, end)
        start = end


def grown(array: np.ndarray, size: int, count: int) -> np.ndarray:
    """The array with at least `size` slots. Its `count` entries have not wrapped round, and keep theirs."""
    if len(array) >= size:
        return array
    larger = np.zeros((size, *array.shape[1:]), array.dtype)
    larger[:count] = array[:count]
    return larger


def restored(state: _saved.State, name: str, array: np.ndarray, count: int) -> np.ndarray:
    """The array of which `array[:count]` was saved. The rest of `array` is still zeros."""
    written = min(count, len(array))
    saved = _saved.array(state, name, array.dtype, written, *array.shape[1:])
    if written == len(array):
        return saved
    whole = saved.base  # a folder's reader leaves the room that is needed here
    if isinstance(whole, np.ndarray) and (whole.shape, whole.dtype) == (array.shape, array.dtype):
        return whole
    array[:written] = saved
    return array
