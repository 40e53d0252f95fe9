"""Uniform draws: the same numbers as SB3 takes from NumPy's global generator, in the same order."""

import numpy as np


def draw_slots(batch_size: int, rows: int, pos: int, full: bool, skip_pos: bool) -> np.ndarray:
    """With `skip_pos`, never the slot at the write position, whose observation is already overwritten."""
    if full and skip_pos:
        return (np.random.randint(1, rows, size=batch_size) + pos) % rows
    return np.random.randint(0, rows if full else pos, size=batch_size)


def draw_envs(batch_size: int, n_envs: int) -> np.ndarray:
    if n_envs == 1:  # a draw from one value takes nothing from the generator, so it can be left out
        return np.zeros(batch_size, np.int64)
    return np.random.randint(0, n_envs, size=batch_size)
