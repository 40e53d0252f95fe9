"""Checking what callers pass, before anything is stored."""

from typing import Any

import numpy as np
import torch as th

MAX_TRANSITIONS, MAX_ENVS = 1 << 31, 1 << 16


def numeric(name: str, value: Any) -> np.ndarray:
    array = value.detach().cpu().numpy() if isinstance(value, th.Tensor) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array


def _survives(array: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        return np.array_equal(cast, array, equal_nan=True) and np.array_equal(
            cast.astype(array.dtype), array, True
        )


def observation(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`value` with exactly this shape, whose first axis is the environments, and this dtype."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
        return value
    array = numeric(name, value)
    # As in SB3, a Discrete observation may lack its last axis, and a single environment's its first.
    if (*array.shape, 1) == shape[:2] == shape or (1, *array.shape) == shape:
        array = array.reshape(shape)
    if array.shape != shape:
        if array.ndim and array.shape[1:] in (shape[1:], () if shape[1:] == (1,) else None):
            raise ValueError(
                f"{name} holds {len(array)} environments, but the buffer was built with "
                f"n_envs={shape[0]}. Add one observation for each, or build the buffer with that many."
            )
        raise ValueError(
            f"{name} has shape {array.shape}, but the buffer needs {shape}: n_envs, then the observation "
            "space's shape. Fix the space or reshape the observation."
        )
    if array.dtype != dtype and (
        (array.dtype.kind == "f" and dtype.kind != "f") or not _survives(array, dtype)
    ):
        raise ValueError(
            f"{name} has dtype {array.dtype}, but the observation space is {dtype}; "
            "storing it would lose data. Fix the space or cast the observation."
        )
    return array.astype(dtype, copy=False)


def column(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A row of actions, rewards or flags. Floats are rounded as SB3 rounds them; nothing else may change."""
    array = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else numeric(name, value)
    if array.shape != shape:
        if array.size != (shape[0] if len(shape) == 1 else shape[0] * shape[1]):
            raise ValueError(
                f"{name} has shape {array.shape}, but a buffer with n_envs={shape[0]} needs {shape}. "
                "Pass one for each environment."
            )
        array = array.reshape(shape)
    if dtype.kind != "f" and array.dtype != dtype and not _survives(array, dtype):
        raise ValueError(
            f"{name} has {array.dtype} values that {dtype} cannot hold; storing it would lose data. "
            f"Fix the space or cast the {name}."
        )
    return array
