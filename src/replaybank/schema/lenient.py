"""Checking spaces and values for the buffer classes and record buffers. Any shape of the right size fits."""

from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.schema.values import cast, numeric, survives

_LEAVES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def refuse_other_spaces(space: spaces.Space) -> None:
    for leaf in space.spaces.values() if isinstance(space, spaces.Dict) else [space]:
        if not isinstance(leaf, _LEAVES):
            raise ValueError(
                f"Cannot store observations of {leaf}. Use a Box, Discrete, MultiDiscrete or MultiBinary "
                "space, or one Dict of them; gymnasium's FlattenObservation makes a Box of most others."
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
    return cast(name, array, dtype, "the observation space", whole_floats=False)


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
    if dtype.kind != "f" and array.dtype != dtype and not survives(array, dtype):
        raise ValueError(
            f"{name} has {array.dtype} values that {dtype} cannot hold; storing it would lose data. "
            f"Fix the space or cast the {name}."
        )
    return array.astype(dtype, copy=False)


def refuse_infos(infos: Any, n_envs: int) -> None:
    hint = " A single dict is what a Gymnasium vector gives: for its steps, use replaybank.Bank.for_env."
    raise ValueError(
        f"infos must be a list with one dict for each environment, and n_envs={n_envs}."
        + hint * isinstance(infos, dict)
    )
