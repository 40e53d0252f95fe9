"""Checking the arguments that a `Bank` is built with, and reading them from an environment."""

from collections.abc import Mapping
from typing import Any

import numba
from gymnasium import Wrapper, spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import Autoreset

from replaybank import _arguments
from replaybank.schema.schema import (
    AUTORESETS,
    DISABLED,
    MAX_ENVS,
    MAX_TRANSITIONS,
    NEXT_STEP,
    SAME_STEP,
    Schema,
)

_MODES = {
    AutoresetMode.NEXT_STEP: NEXT_STEP,
    AutoresetMode.SAME_STEP: SAME_STEP,
    AutoresetMode.DISABLED: DISABLED,
}
_TAKEN_NAMES = "self", "obs", "action", "reward", "next_obs", "terminated", "truncated", "info", "ids"
_MAX_THREADS, _MOST_USEFUL_THREADS = 1024, 8  # beyond a few threads, the speed of memory is the limit


def thread_count(threads: int | None) -> int:
    if threads is None:  # Numba's default is the number of cores that the process may run on
        return min(numba.config.NUMBA_DEFAULT_NUM_THREADS, _MOST_USEFUL_THREADS)  # type: ignore[attr-defined]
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


def _fields(fields: Any) -> dict[str, spaces.Space]:
    if not isinstance(fields, Mapping | spaces.Dict | None):
        raise ValueError(
            f"fields must map each name to a Gymnasium space, and not be a {type(fields).__name__}."
        )
    for name in fields.keys() if fields else ():
        if type(name) is not str or name in _TAKEN_NAMES:
            raise ValueError(f"A field cannot be called {name!r}. Use a string other than {_TAKEN_NAMES}.")
    return dict(fields.items()) if fields else {}


def schema(
    capacity: Any, observation_space: Any, action_space: Any, n_envs: Any, autoreset: Any, fields: Any
) -> Schema:
    capacity = _arguments.size("capacity", capacity, 1, MAX_TRANSITIONS)
    count = 1 if n_envs is None else _arguments.whole_number("n_envs", n_envs, 1, MAX_ENVS)
    if capacity < count:
        raise ValueError(f"A capacity of {capacity} cannot hold one step of {count} environments. Raise it.")
    mode = _autoreset(autoreset, n_envs)
    return Schema(capacity, observation_space, action_space, count, n_envs is not None, mode, _fields(fields))


def of_env(env: Any) -> dict[str, Any]:
    """The spaces of one environment, and for a vector its size and its autoreset mode if it reports one."""
    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise ValueError(f"for_env needs a Gymnasium environment or vector, not a {type(env).__name__}.")
    if callable(env.observation_space):
        raise ValueError(
            f"{type(env).__name__} has a space for each agent, as PettingZoo's environments do. Build a bank "
            "for one: Bank(capacity, env.observation_space(agent), env.action_space(agent))."
        )
    n_envs = getattr(env, "num_envs", None)
    if n_envs is None:
        inner = env
        while isinstance(inner, Wrapper) and not isinstance(inner, Autoreset):
            inner = inner.env
        mode = NEXT_STEP if isinstance(inner, Autoreset) else None
        return {
            "observation_space": env.observation_space,
            "action_space": env.action_space,
            "autoreset": mode,
        }
    # Gymnasium's vectors of one class share a `metadata` dict, so the mode in it may be another vector's.
    reported = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if not isinstance(reported, AutoresetMode):
        reported = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    is_gymnasium = hasattr(env, "single_observation_space")
    return {
        "observation_space": env.single_observation_space if is_gymnasium else env.observation_space,
        "action_space": env.single_action_space if is_gymnasium else env.action_space,
        "n_envs": n_envs,
        "autoreset": reported if is_gymnasium else None,
    }


class Size(int):
    """A number of random draws. NumPy calls `np.prod` on it, which doubles the time unless it has `prod`."""

    def prod(self, **options: Any) -> int:
        return self
