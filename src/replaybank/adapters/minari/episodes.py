"""Reading a dataset's episodes, which Minari itself never checks, and their infos in any of its formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

_ADVICE = "Repair it, or leave it out with the dataset's filter_episodes."


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, AssertionError) as error:
        raise ValueError(f"Cannot import episode {number}. {str(error).rstrip('.')}. {_ADVICE}") from error


def lengths(dataset: Any) -> list[int]:
    return [
        int(each["total_steps"]) for each in dataset.storage.get_episode_metadata(dataset.episode_indices)
    ]


def checked(dataset: Any, observed: spaces.Space, with_infos: bool = False) -> Iterator[Any]:
    """Each episode, once it is known to hold every part of every step. `observed` may leave keys out."""
    counts = lengths(dataset)
    episodes = iter(dataset)
    for number, steps in zip(dataset.episode_indices, counts, strict=True):
        with _naming(number):
            episode = next(episodes)
            _check("observations", episode.observations, observed, steps, steps + 1)
            _check("actions", episode.actions, dataset.action_space, steps, steps)
            for name in ("rewards", "terminations", "truncations"):
                _check(name, getattr(episode, name), spaces.Discrete(1), steps, steps)
            if with_infos:
                _check_infos("infos", episode.infos or {}, steps)
        yield episode


def _check(name: str, values: Any, space: spaces.Space, steps: int, needed: int) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        given = dict(enumerate(values)) if isinstance(values, tuple) else values
        for key, part in parts:
            if key not in given:
                raise ValueError(f"It has no {name}[{key!r}]")
            _check(f"{name}[{key!r}]", given[key], part, steps, needed)
    elif (count := _count(values)) != needed:
        raise ValueError(f"It has {count:,} {name}, but its {steps:,} steps need {needed:,}")
    elif space.shape is not None and np.size(values) != needed * prod(space.shape):
        raise ValueError(f"Each of its {name} has shape {np.shape(values)[1:]}, but needs {space.shape}")


def _count(values: Any) -> int:
    return len(values) if np.ndim(values) else 0


def _check_infos(name: str, values: Any, steps: int) -> None:
    if isinstance(values, dict):
        for key, each in values.items():
            _check_infos(f"{name}[{key!r}]", each, steps)
    elif (count := _count(values)) not in (steps, steps + 1):
        raise ValueError(f"It has {count:,} {name}, but copy_info_dict needs one for each of {steps:,} steps")


def field(name: str, space: spaces.Space, info: Any, steps: int) -> Any:
    """An info's value at each step. It may or may not begin with that of the reset."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        info = by_key(info)
        if not isinstance(info, dict):
            raise ValueError(f"Its info {name!r} is missing, or is not nested as {space} is.")
        if isinstance(space, spaces.Dict):
            return {key: field(name, part, info.get(key), steps) for key, part in space.spaces.items()}
        # Minari reads a tuple among the infos back as a dict, whose keys depend on the format.
        parts = [info.get(f"_index_{i}", info.get(str(i))) for i in range(len(space))]
        return tuple(field(name, inner, part, steps) for inner, part in zip(space, parts, strict=True))
    values = at_each_step(info, steps)
    if values is None:
        raise ValueError(f"It has no info {name!r} with a value for each step. Leave that out of fields.")
    # Arrow flattens the arrays inside a nested info, and Minari does not give them their shape back.
    shape = space.shape or ()
    return values.reshape(steps, *shape) if values.shape == (steps, prod(shape)) else values


def by_key(info: Any) -> Any:
    """From Arrow and Parquet, a nested info is a dict for each step. This gives HDF5's dict of arrays."""
    if isinstance(info, list | np.ndarray) and np.iterable(info) and len(info) and type(info[-1]) is dict:
        return {key: [each and each[key] for each in info] for key in info[-1]}
    return info


def at_each_step(info: Any, steps: int) -> np.ndarray | None:
    """An info that is not nested, without the reset's value. None unless each step has one of one shape."""
    count = len(info) if isinstance(info, list) else _count(info)
    if count not in (steps, steps + 1):
        return None
    values = info[count - steps :]
    if isinstance(values, list) and any(each is None for each in values):
        return None
    try:
        return _stacked(values)
    except ValueError:
        return None


def _stacked(values: Any) -> np.ndarray:
    is_nested = isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object)
    return np.stack([_stacked(each) for each in values]) if is_nested else np.asarray(values)
