"""Drawing rows and environments from NumPy's global generator, number for number as SB3 does."""

import pickle
import zlib
from typing import Protocol

import numpy as np

from replaybank import _core

_ONE_ENV = np.zeros(0, np.int64)


class Filled(Protocol):
    """How far a ring of rows has been written."""

    buffer_size: int
    pos: int
    full: bool
    optimize_memory_usage: bool


def seed() -> int:
    """One that follows from the generator's state, without drawing from it."""
    return zlib.crc32(pickle.dumps(np.random.get_state(legacy=False), 4))


def _randint(low: int, high: int, size: int) -> np.ndarray:
    """The numbers that `np.random.randint` gives, in a tenth of its time."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    with bits.lock:
        return _core.randint(bits, low, high, size)


def draw_rows(buffer: Filled, batch_size: int) -> np.ndarray:
    """The same numbers as SB3 takes from NumPy's global generator."""
    rows = buffer.buffer_size
    if not buffer.full:
        return _randint(0, buffer.pos, batch_size)
    if buffer.optimize_memory_usage:  # the observations of the row at `pos` are already overwritten
        return (_randint(1, rows, batch_size) + buffer.pos) % rows
    return _randint(0, rows, batch_size)


def draw_envs(n_envs: int, batch_size: int) -> np.ndarray:
    """SB3's second draw, which takes nothing from the generator if there is one environment."""
    return _ONE_ENV if n_envs == 1 else _randint(0, n_envs, batch_size)
