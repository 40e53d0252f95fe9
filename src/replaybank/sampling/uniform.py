"""Uniform draws: the same numbers as SB3 takes from NumPy's global generator, in the same order.

`np.random.randint` spends a tenth of a small batch's time on its arguments, so we call the generator through
the C interface that NumPy offers for Numba. NumPy has promised never to change what `randint` gives.
"""

import ctypes
from functools import lru_cache

import numpy as np
from numpy.random.mtrand import get_bit_generator

from replaybank.codec.machine import call32, kernel


@kernel
def _fill(next_uint32: int, state: int, mask: int, high: int, out: np.ndarray) -> None:
    done = 0
    while done < len(out):
        out[done] = call32(next_uint32, state) & mask
        done += out[done] < high


@lru_cache(maxsize=1)
def _addresses(generator: np.random.BitGenerator) -> tuple[int | None, int]:
    return ctypes.cast(generator.ctypes.next_uint32, ctypes.c_void_p).value, generator.ctypes.state_address


def below(high: int, size: int) -> np.ndarray:
    """`np.random.randint(0, high, size)`."""
    if not 1 < high <= 1 << 32:  # a draw from one value takes nothing from the generator
        return np.zeros(size, np.int64) if high == 1 else np.random.randint(0, high, size, np.int64)
    generator, out = get_bit_generator(), np.empty(size, np.int64)
    with generator.lock:
        _fill(*_addresses(generator), (1 << int(high - 1).bit_length()) - 1, high, out)
    return out


def draw_slots(batch_size: int, rows: int, pos: int, full: bool, skip_pos: bool) -> np.ndarray:
    """With `skip_pos`, never the slot at the write position, whose observation is already overwritten."""
    if full and skip_pos:
        return (below(rows - 1, batch_size) + 1 + pos) % rows
    return below(rows if full else pos, batch_size)
