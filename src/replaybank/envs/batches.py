"""Walks over observations that may be arrays, or dicts and tuples of them."""

from collections.abc import Callable
from typing import Any

import numpy as np


def map_leaves(function: Callable[[np.ndarray], Any], batch: Any) -> Any:
    """The same nesting, with `function` applied to each array."""
    if isinstance(batch, dict):
        return {key: map_leaves(function, value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, value) for value in batch)
    return function(batch)


def leaves(batch: Any) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    map_leaves(found.append, batch)
    return found


def copy_row(batch: Any, index: int) -> Any:
    """One environment's observation, which shares no memory with the batch."""
    return map_leaves(lambda array: array[index].copy(), batch)
