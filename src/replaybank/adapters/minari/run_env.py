"""The environment that `recover_environment()` builds for the export of a run."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from replaybank.envs.batches import copy_row
from replaybank.runs.config.settings import Settings
from replaybank.runs.environments import build_env
from replaybank.schema.tree import mapped


class RunEnv(gym.Env):
    """One of a run's environments, with observations and rewards as its replay buffer stored them.

    It steps the vector that the run trained on, because a native Atari back end has no other form.

    :param settings: those of the run's settings that describe its environment
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = Settings(**settings)
        self._vector = self._build(None)
        self.observation_space = self._vector.observation_space
        self.action_space = self._vector.action_space
        self._first_obs: Any = None  # of the episode that the vector has already begun

    def _build(self, seed: int | None) -> VecEnv:
        vector = build_env(self._settings, 1, seed)
        space = vector.observation_space
        parts: Any = space.values() if isinstance(space, spaces.Dict) else [space]
        # An SB3 model does the same to its environment.
        channels_last = any(is_image_space(x) and not is_image_space_channels_first(x) for x in parts)
        return VecTransposeImage(vector) if channels_last else vector

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise ValueError("A run's environment takes no reset options.")
        super().reset(seed=seed)
        if seed is not None:  # After a lost life, a reset would go on with the same game.
            self._vector.close()
            self._vector = self._build(seed)
            self._first_obs = None
        obs = self._first_obs
        self._first_obs = None
        return copy_row(self._vector.reset(), 0) if obs is None else obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        batch, rewards, dones, (info,) = self._vector.step(np.asarray(action)[None])
        obs = copy_row(batch, 0)
        done = bool(dones[0])
        truncated = bool(info.pop("TimeLimit.truncated", False))
        self._first_obs = obs if done else None
        if done:
            obs = mapped(lambda last: np.array(last)[()], info.pop("terminal_observation"))
        return obs, float(rewards[0]), done and not truncated, done and truncated, info

    def close(self) -> None:
        self._vector.close()
