"""A new bank from whole episodes, with the spaces that the first one shows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.bank import arguments
from replaybank.schema import values
from replaybank.schema.schema import RESERVED_NAMES, Schema

_REQUIRED = "obs", "action", "reward", "terminated"


def space_of(name: str, rows: Any) -> spaces.Space:
    """The widest space of one row: a `Box` over all of its dtype, nested as `rows` is."""
    if isinstance(rows, Mapping):
        return spaces.Dict([(key, space_of(f"{name}[{key!r}]", part)) for key, part in rows.items()])
    if isinstance(rows, tuple):
        return spaces.Tuple([space_of(f"{name}[{index}]", part) for index, part in enumerate(rows)])
    array = values.numeric(name, rows)
    if not array.ndim:
        raise ValueError(f"{name} is a single value, but needs a row for each step.")
    shape = array.shape[1:]
    dtype: Any = array.dtype.type
    if array.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    if array.dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def _checked(episodes: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Mapping):
            raise ValueError(
                f"Episode {number} is a {type(episode).__name__}. Pass an iterable of dicts, each with the "
                "arguments of add_episode."
            )
        if missing := [name for name in _REQUIRED if name not in episode]:
            raise ValueError(f"Episode {number} has no {missing}. Each needs {list(_REQUIRED)}.")
        yield episode


def plan(
    episodes: Iterable[Mapping[str, Any]],
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    options: dict[str, Any],
) -> tuple[Schema, Callable[[Any], None]]:
    """The new bank's schema, and a function that fills it. The schema's own options leave `options`."""
    remaining = _checked(episodes)
    if (first := next(remaining, None)) is None:
        raise ValueError("There are no episodes. For an empty bank, call Bank with its spaces.")
    if observation_space is None:
        observation_space = space_of("obs", first["obs"])
    if action_space is None:
        action_space = space_of("action", first["action"])
    reward_space = options.pop("reward_space", None)
    if reward_space is None and prod(shape := values.numeric("reward", first["reward"]).shape[1:]) > 1:
        reward_space = spaces.Box(-np.inf, np.inf, shape)
    given = options.pop("fields", None) or {}
    keywords = {*RESERVED_NAMES, *given}
    fields = {name: space_of(name, rows) for name, rows in first.items() if name not in keywords}
    schema = arguments.schema(
        options.pop("capacity", None),
        observation_space,
        action_space,
        options.pop("n_envs", None),
        options.pop("autoreset", None),
        {**fields, **given},
        reward_space,
    )
    every = chain(iter([first]), remaining)  # The iterator lets go of the first episode once it is past it.

    def fill(bank: Any) -> None:
        steps = 0
        for number, episode in enumerate(every):
            try:
                steps += len(bank.add_episode(**episode))
            except ValueError as error:
                raise ValueError(f"Cannot add episode {number}. {error}") from error
            if steps > len(bank):
                raise ValueError(
                    f"The episodes have more steps than the capacity, {bank.capacity:,}. Raise it, or leave "
                    "it out to keep them all."
                )

    return schema, fill
