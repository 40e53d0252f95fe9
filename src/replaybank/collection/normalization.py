"""Reads the raw observations beneath a `VecNormalize`, and can freeze its statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from replaybank.collection.step import Observations, with_terminal_rows
from replaybank.schema.tree import mapped


class RawTap(VecEnvWrapper):
    """Keeps a copy of the observations that pass through it.

    `VecNormalize` overwrites the terminal observation with a clipped float32 one, from which
    `unnormalize_obs` cannot recover the original. So it is copied here first.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.raw_obs: Observations = None
        self.raw_reached: Observations = None

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self.raw_obs = mapped(np.array, obs)
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.raw_obs = mapped(np.array, obs)
        self.raw_reached = with_terminal_rows(self.raw_obs, dones, infos)
        return obs, rewards, dones, infos


@contextmanager
def tapped(normalize: VecNormalize, tap: RawTap | None, update_statistics: bool) -> Iterator[None]:
    """Put `tap` under `normalize` for one call. Between calls the user's environment is as they built it."""
    venv = normalize.venv
    training = normalize.training
    normalize.venv = venv if tap is None else tap
    normalize.training = training and update_statistics
    try:
        yield
    finally:
        normalize.venv = venv
        normalize.training = training
