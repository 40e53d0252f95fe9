"""Arrays in which entry `n` lies at `n % len(array)`."""

import numpy as np

from replaybank import _saved


def write(array: np.ndarray, first: int, values: np.ndarray) -> None:
    """Store entries from number `first` on. There must be no more of them than the array holds."""
    start = first % len(array)
    if (end := start + len(values)) <= len(array):
        array[start:end] = values
    else:
        room = len(array) - start
        array[start:], array[: len(values) - room] = values[:room], values[room:]


def restored(state: _saved.State, name: str, array: np.ndarray, count: int) -> np.ndarray:
    """The array of which `array[:count]` was saved. `array` is still all zeros."""
    written = min(count, len(array))
    saved = _saved.array(state, name, array.dtype, written, *array.shape[1:])
    if written == len(array):
        return saved
    array[:written] = saved
    return array
