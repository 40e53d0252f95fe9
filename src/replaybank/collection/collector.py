"""Steps a vector environment, and turns what comes back into correct transitions."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from replaybank.collection.actions import ActionChooser
from replaybank.collection.normalization import RawTap, tapped
from replaybank.collection.scores import Scoreboard
from replaybank.collection.step import Observations, Step, with_terminal_rows
from replaybank.envs.copying import keeping_last
from replaybank.schema.tree import mapped

# Atari's standard limit: 30 minutes of play, at 4 frames a step.
MAX_GAME_STEPS = 27_000


def as_vec_env(env: gym.Env | VecEnv) -> VecEnv:
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, gym.Env):
        return DummyVecEnv([lambda: env])
    raise TypeError(
        f"The environment is a {type(env).__name__}. Pass an SB3 VecEnv, such as replaybank.make_env() "
        "returns, or one Gymnasium environment."
    )


class Collector:
    """Steps `env` with `model`, or at random if it is None. Call `reset` first.

    `VecNormalize` statistics are updated only with `update_statistics`.
    """

    def __init__(
        self, env: VecEnv, model: Any, *, deterministic: bool = True, update_statistics: bool = False
    ) -> None:
        self.env = env
        self.scoreboard = Scoreboard(env)
        self._actions = ActionChooser(env, model, deterministic)
        self._update_statistics = update_statistics
        self._normalize = normalize = unwrap_vec_normalize(env)
        self._tap = RawTap(normalize.venv) if normalize is not None and normalize.norm_obs else None
        self.num_envs = env.num_envs
        self.action_space = env.action_space
        # The space of the observations in a `Step`.
        self.observation_space = (env if self._tap is None else self._tap).observation_space
        self._seen: Observations = None  # what the policy sees
        self._raw: Observations = None  # what a buffer stores
        self._episode_starts = np.ones(env.num_envs, dtype=bool)

    def reset(self, seed: int | None = None) -> None:
        """Fully reset every environment. `seed` seeds them and the random actions."""
        if seed is not None:
            self.env.seed(seed)
            self.env.action_space.seed(seed)
        self.scoreboard.abandon_episodes()
        with self._normalization():
            self._see(self.env.reset())
        self._episode_starts = np.ones(self.env.num_envs, dtype=bool)

    def step(self) -> Step:
        if self._seen is None:
            raise RuntimeError("Call reset() before the first step().")
        obs = self._raw
        actions = self._actions.choose(self._seen, self._episode_starts)
        with self._normalization(), keeping_last(self.env.unwrapped):
            seen, rewards, dones, infos = self.env.step(actions)
        self._see(seen)
        rewards = np.array(rewards) if self._normalize is None else self._normalize.get_original_reward()
        self._episode_starts = dones = np.array(dones, dtype=bool)
        infos = [dict(info) for info in infos]
        reached = with_terminal_rows(self._raw, dones, infos) if self._tap is None else self._tap.raw_reached
        scores, game_over = self.scoreboard.update(rewards, dones, infos)
        return Step(obs, reached, actions, rewards, dones, infos, game_over, scores)

    def _see(self, obs: Observations) -> None:
        # A copy, because environments reuse their output: `VecFrameStack.reset` zeroes its last one.
        self._seen = mapped(np.array, obs)
        self._raw = self._seen if self._tap is None else self._tap.raw_obs

    def _normalization(self) -> AbstractContextManager[None]:
        if self._normalize is None:
            return nullcontext()
        return tapped(self._normalize, self._tap, self._update_statistics)
