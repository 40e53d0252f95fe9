"""Copies the observations of an environment that may draw each one into the same array.

A frame stack keeps the arrays that it is given, and a vector keeps an episode's last observation while it
resets. Without a copy, both would come to hold the newest picture.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv


class CopyObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Returns observations that no later call changes."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)

    def observation(self, observation: Any) -> Any:
        return deepcopy(observation)


def step_keeping_last(step: Callable[[Any], Any], action: Any) -> tuple[Any, ...]:
    """`step(action)`, with a copy of the observation if it ends an episode."""
    obs, reward, terminated, truncated, info = step(action)
    return deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


@contextmanager
def keeping_last(vector: Any) -> Iterator[None]:
    """While a vector in this process steps, each of its environments does so through `step_keeping_last`."""
    envs: list[Any] = vector.envs if isinstance(vector, DummyVecEnv | SyncVectorEnv) else []
    patched = [(env, vars(env).get("step")) for env in envs]
    for env in envs:
        vars(env)["step"] = partial(step_keeping_last, env.step)
    try:
        yield
    finally:
        for env, own in patched:
            if own is None:
                vars(env).pop("step", None)
            else:
                vars(env)["step"] = own
