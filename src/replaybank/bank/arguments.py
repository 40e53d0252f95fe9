"""Checking the arguments that a `Bank` is built with, and reading them from an environment."""

import os
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from gymnasium import Wrapper, spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers import Autoreset

from replaybank import _arguments
from replaybank.schema.schema import (
    AUTORESETS,
    DISABLED,
    MAX_ENVS,
    MAX_TRANSITIONS,
    NEXT_STEP,
    RESERVED_NAMES,
    SAME_STEP,
    Schema,
)
from replaybank.schema.tree import Tree

_MODES = {
    AutoresetMode.NEXT_STEP: NEXT_STEP,
    AutoresetMode.SAME_STEP: SAME_STEP,
    AutoresetMode.DISABLED: DISABLED,
}
_FIRST_SLOTS = 64  # of a bank with no capacity
_MAX_THREADS = 1024
_MOST_USEFUL_THREADS = 8  # beyond a few threads, the speed of memory is the limit


def thread_count(threads: int | None) -> int:
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _MOST_USEFUL_THREADS)
    return _arguments.whole_number("threads", threads, 1, _MAX_THREADS)


def _autoreset(mode: Any, n_envs: int | None) -> str:
    if mode is None and n_envs is not None:
        raise ValueError(
            f"With n_envs, autoreset must say what the vector does when an episode ends: one of "
            f"{AUTORESETS}. Gymnasium's default is 'next_step', and Bank.for_env reads it from a Gymnasium "
            "vector. An SB3 VecEnv needs 'disabled', with each terminal_observation put into next_obs."
        )
    names = (
        {None: DISABLED} | _MODES | {m.value: name for m, name in _MODES.items()} | {n: n for n in AUTORESETS}
    )
    if not isinstance(mode, str | AutoresetMode | None) or mode not in names:
        raise ValueError(f"autoreset must be an AutoresetMode or one of {AUTORESETS}, not {mode!r}.")
    if n_envs is None and names[mode] == SAME_STEP:
        raise ValueError(
            'autoreset="same_step" is for a vector of environments. Give n_envs, or leave it out.'
        )
    return names[mode]


def checked_fields(fields: Any) -> dict[str, spaces.Space]:
    if not isinstance(fields, Mapping | spaces.Dict | None):
        raise ValueError(
            f"fields must map each name to a Gymnasium space, and not be a {type(fields).__name__}."
        )
    for name in fields.keys() if fields else ():
        if type(name) is not str:
            raise ValueError(f"A field cannot be called {name!r}. Use a string.")
        if name in RESERVED_NAMES:
            raise ValueError(
                f"A field cannot be called {name!r}: that name is reserved for the bank's own keywords. "
                f"Use another, such as {name + '_'!r}."
            )
    return dict(fields.items()) if fields else {}


def schema(
    capacity: Any,
    observation_space: Any,
    action_space: Any,
    n_envs: Any,
    autoreset: Any,
    fields: Any,
    reward_space: Any = None,
) -> Schema:
    count = 1 if n_envs is None else _arguments.whole_number("n_envs", n_envs, 1, MAX_ENVS)
    grows = capacity is None
    capacity = (
        max(_FIRST_SLOTS, count) if grows else _arguments.size("capacity", capacity, 1, MAX_TRANSITIONS)
    )
    if capacity < count:
        raise ValueError(f"A capacity of {capacity} cannot hold one step of {count} environments. Raise it.")
    mode = _autoreset(autoreset, n_envs)
    return Schema(
        capacity,
        observation_space,
        action_space,
        count,
        n_envs is not None,
        mode,
        checked_fields(fields),
        grows=grows,
        reward_space=reward_space,
    )


def _refuse_other_apis(env: Any) -> None:
    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise ValueError(f"for_env needs a Gymnasium environment or vector, not a {type(env).__name__}.")
    if callable(env.observation_space) and hasattr(env, "default_params"):
        raise ValueError(
            f"{type(env).__name__} is a gymnax environment, whose spaces are not Gymnasium's. Pass "
            "gymnax.wrappers.GymnaxToGymWrapper(env), or build a Bank with Gymnasium's spaces."
        )
    if callable(env.observation_space):
        raise ValueError(
            f"{type(env).__name__} has a space for each agent, as PettingZoo's environments do. Use "
            "replaybank.adapters.pettingzoo.ParallelBank(env, capacity)."
        )


def _layers(env: Any) -> Iterator[Any]:
    """The environment, and all that it wraps."""
    yield env
    while isinstance(env, Wrapper):
        yield (env := env.env)


def _vector_in(env: Any) -> Any:
    """The vector that `env` is or wraps, or None. Gymnasium's wrappers pass no attribute of it on."""
    if getattr(env, "num_envs", None) is not None:
        return env
    for inner in _layers(env):
        if getattr(inner, "num_envs", None) is not None and hasattr(inner, "single_action_space"):
            # A wrapper may present a vector of one as a single environment.
            outer, single = (
                Tree(x, "the action space") for x in (env.action_space, inner.single_action_space)
            )
            return inner if len(outer.leaves[0].shape) > len(single.leaves[0].shape) else None
    return None


def _reward_space(env: Any) -> spaces.Box | None:
    """As MO-Gymnasium gives it: for one environment, on vectors too, and not passed on by wrappers.

    Other libraries describe a reward that is a plain number by a Box of one entry.
    """
    while not any(cls.__name__ == "LinearReward" for cls in type(env).__mro__):  # which sums the objectives
        space = getattr(env, "reward_space", None)
        if isinstance(space, spaces.Box):
            return space if prod(space.shape) > 1 else None
        if not isinstance(env, Wrapper | VectorWrapper):
            break
        env = env.env
    return None


def of_env(env: Any) -> dict[str, Any]:
    """The spaces of one environment, and for a vector its size and its autoreset mode if it reports one."""
    _refuse_other_apis(env)
    if (vector := _vector_in(env)) is None:
        resets_itself = any(isinstance(inner, Autoreset) for inner in _layers(env))
        return {
            "observation_space": env.observation_space,
            "action_space": env.action_space,
            "reward_space": _reward_space(env),
            "autoreset": NEXT_STEP if resets_itself else None,
        }
    # Gymnasium's vectors of one class share a `metadata` dict, so the mode in it may be another vector's.
    reported = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if not isinstance(reported, AutoresetMode):
        reported = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    owner = next((inner for inner in _layers(env) if hasattr(inner, "single_observation_space")), None)
    return {
        "observation_space": env.observation_space if owner is None else owner.single_observation_space,
        "action_space": env.action_space if owner is None else vector.single_action_space,
        "reward_space": _reward_space(env),
        "n_envs": vector.num_envs,
        "autoreset": None if owner is None else reported,
    }
