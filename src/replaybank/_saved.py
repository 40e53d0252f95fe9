"""Checked reading of saved state. The kernels check no bounds, so nothing saved is trusted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

# Saved state is a tree of dicts and lists whose leaves are arrays and JSON values.
State = dict[str, Any]
_MAPPINGS = dict, Mapping  # the first is far quicker to test for
VERSION = 11  # of snapshots, pickles and folders. docs/internals.md lists the versions.


def _damaged(problem: str) -> ValueError:
    return ValueError(f"The saved data is damaged: {problem}.")


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise _damaged(problem)


def field(state: object, name: str, kind: type) -> Any:
    if not (isinstance(state, _MAPPINGS) and name in state):
        raise _damaged(f"{name!r} is missing")
    if type(value := state[name]) is not kind:
        raise _damaged(f"{name!r} is not of type {kind.__name__}")
    return value


def integer(state: object, name: str, low: int, high: int) -> int:
    value: int = field(state, name, int)
    if not low <= value <= high:
        raise _damaged(f"{name!r} is {value}, outside {low} to {high}")
    return value


def usable(value: np.ndarray, written: bool = False) -> np.ndarray:
    """The array or a copy, aligned and in C order. `np.require` takes ten times as long."""
    flags = value.flags
    return (
        value if flags.c_contiguous and flags.aligned and (flags.writeable or not written) else value.copy()
    )


def array(state: object, name: str, dtype: DTypeLike, *shape: int | None, written: bool = True) -> np.ndarray:
    """The array `name`, fit for a kernel. `None` in `shape` stands for any length.

    An array that is never `written` is not copied for being read-only, so it can stay mapped from a file.
    """
    value: np.ndarray = field(state, name, np.ndarray)
    fits = value.ndim == len(shape)
    for wanted, length in zip(shape, value.shape, strict=False):
        fits = fits and wanted in (None, length)
    if not (value.dtype == dtype and fits):
        raise _damaged(f"{name!r} is {value.dtype} of shape {value.shape}")
    if value.dtype == bool:  # To the core, any other byte is undefined.
        expect(value.view(np.uint8).max(initial=0) <= 1, f"{name!r} has a flag that is neither 0 nor 1")
    return usable(value, written)


def check_version(state: Any) -> int:
    version = integer(state, "version", 1, 1 << 31)
    if version > VERSION:
        raise ValueError(
            f"This buffer was saved in format version {version} by a newer replaybank, and this one "
            f"reads up to version {VERSION}. Upgrade replaybank to open it."
        )
    return version
