"""Turning an index into positions, which count a storage's steps in row-major order.

A *window* is a tensor on torch's "meta" device. It holds no data, only a shape, strides and an offset, so it
describes a slice of a million positions as cheaply as a slice of ten.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def window(shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def is_basic(part: Any) -> bool:
    """Whether torch answers this part of an index with a view."""
    return part is None or (isinstance(part, int | np.integer | slice) and not isinstance(part, bool))


def _is_one_integer(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.ndim == 0 and part.dtype not in (torch.bool, torch.uint8)
    return isinstance(part, np.ndarray) and part.ndim == 0 and part.dtype.kind == "i"


def gives_view(index: Any) -> bool:
    """Whether torch answers a whole index with a view. It takes an array of one integer as that integer."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is Ellipsis or is_basic(part) or _is_one_integer(part) for part in parts)


def with_integers(index: Any) -> tuple[Any, ...]:
    """An index that gives a view, in a form that a window takes: it cannot read a NumPy array's value."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(int(part) if _is_one_integer(part) else part for part in parts)


def is_integer_array(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.ndim > 0 and part.dtype in (torch.int64, torch.int32)
    return isinstance(part, np.ndarray) and part.ndim > 0 and part.dtype.kind == "i"


def _with_dimensions(found: Any, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    found = np.asarray(found, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        found = found[..., None] + np.arange(length) * stride
    return found


def _within(part: Any, length: int) -> np.ndarray:
    values = part.cpu().numpy() if isinstance(part, torch.Tensor) else part
    if values.size:
        least = values.min()
        greatest = values.max()
        if least < -length or greatest >= length:
            raise IndexError(f"Index {least if least < -length else greatest} is out of range for {length}.")
        if least < 0:
            return values.astype(np.int64) % length
    return values.astype(np.int64, copy=False)


def positions(view: torch.Tensor, index: tuple[Any, ...] = ()) -> np.ndarray:
    """The positions of `view[index]`, in its shape."""
    if all(map(is_basic, index)):
        view = view[index] if index else view
        return _with_dimensions(view.storage_offset(), view.shape, view.stride())
    shape = view.shape
    strides = view.stride()
    found = view.storage_offset()
    if len(index) <= len(shape) and all(map(is_integer_array, index)):
        for part, length, stride in zip(index, shape, strides, strict=False):
            found = found + _within(part, length) * stride
        return _with_dimensions(found, shape[len(index) :], strides[len(index) :])
    index = tuple(part.cpu() if isinstance(part, torch.Tensor) else part for part in index)
    steps = [torch.arange(length) * stride for length, stride in zip(shape, strides, strict=True)]
    return np.asarray(found + sum(grid[index] for grid in torch.meshgrid(*steps, indexing="ij")))
