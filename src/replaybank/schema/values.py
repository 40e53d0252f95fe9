"""Turning what callers pass into arrays of a given dtype, without silently changing a value."""

import re
from typing import Any

import numpy as np

_SHORT_FLOATS = re.compile("bfloat16|float8")  # NumPy has none of them, and float32 holds them all exactly
_FROM_A_LIBRARY = 2
_FEW = 16  # up to this many values, Python compares them faster than NumPy does
_ANY_FLOAT_HOLDS = 2048  # every whole number up to here


def numeric(name: str, value: Any) -> np.ndarray:
    """`value`, which may be a torch tensor on any device, as real numbers in this machine's byte order."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if _SHORT_FLOATS.search(str(value.dtype)) else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: its parts have different shapes.") from error
    if array.dtype.isbuiltin == _FROM_A_LIBRARY and _SHORT_FLOATS.search(array.dtype.name):
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        found = (
            f"has dtype {array.dtype}" if isinstance(value, np.ndarray) else f"is a {type(value).__name__}"
        )
        raise ValueError(f"{name} must hold real numbers, but {found}.")
    return array if array.dtype.isnative else array.astype(array.dtype.type)


def extremes(array: np.ndarray) -> tuple[Any, Any]:
    """The least and the greatest value of an array that is not empty."""
    if array.size == 1:
        return (value := array.item()), value
    if array.size > _FEW:
        return array.min(), array.max()
    values = array.ravel().tolist()
    return min(values), max(values)


def survives(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `dtype` holds every value exactly."""
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        return np.array_equal(cast, array, True) and np.array_equal(cast.astype(array.dtype), array, True)


def cast(name: str, array: np.ndarray, dtype: np.dtype, owner: str, whole_floats: bool = True) -> np.ndarray:
    """`array` as `dtype`, the dtype of `owner`. Floats are rounded to a narrower float; nothing else may
    change.

    Without `whole_floats`, floats are refused for an integer dtype whatever their values. That is for images,
    where a frame scaled to [0, 1] that happens to be black and white must not pass for one of 0 to 255.
    """
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, copy=False)
    if array.dtype.kind in "iu" and dtype.kind in "iu" and np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    is_float = array.dtype.kind == "f"
    if dtype.kind == "f":
        least, greatest = extremes(array)
        if least >= -_ANY_FLOAT_HOLDS and greatest <= _ANY_FLOAT_HOLDS:
            return array.astype(dtype)
        with np.errstate(over="ignore"):
            rounded = array.astype(dtype)
        if np.array_equal(np.isinf(rounded), np.isinf(array)) if is_float else survives(array, dtype):
            return rounded
    elif (whole_floats or not is_float) and survives(array, dtype):
        return array.astype(dtype)
    raise ValueError(
        f"{name} has dtype {array.dtype}, but {owner} is {dtype}; storing it would lose data. "
        "Fix the space or cast the value."
    )
