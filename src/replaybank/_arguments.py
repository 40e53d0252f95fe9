"""Checks of the numbers and choices that callers pass as arguments."""

import operator
from numbers import Real
from typing import Any

import numpy as np


class NotANumberError(TypeError, ValueError):
    """A TypeError by Python's custom, and a ValueError as every other bad argument here is."""


def whole_number(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """`value` as an int from `low` to `high`."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise NotANumberError(f"{name} must be a whole number, given as an integer, not {value!r}.") from None
    if high is None and number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}.")
    if high is not None and not low <= number <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high:,}, not {number}.")
    return number


def size(name: str, value: Any, low: int, high: int) -> int:
    """A `whole_number` that may also be written as a float, such as `1e6`."""
    is_whole_float = isinstance(value, Real) and not isinstance(value, int) and value % 1 == 0
    return whole_number(name, int(value) if is_whole_float else value, low, high)


def fraction(name: str, value: Any) -> float:
    """`value` as a float from 0 to 1."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise NotANumberError(f"{name} must be a number from 0 to 1, not {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def true_false_or_none(name: str, value: Any) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)


def either(name: str, value: Any, first: str, second: str) -> str:
    if not isinstance(value, str) or value not in (first, second):
        raise ValueError(f'{name} must be "{first}" or "{second}", not {value!r}.')
    return value
