"""What runs inside each Ray actor: an environment, a copy of the model, and the collection loop.

Each request carries everything that it needs, so Ray can repeat it on a restarted actor. The actor's state
only saves work, and lets an episode continue from one chunk to the next.
"""

import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from replaybank.adapters.ray.policies import Explorer, Weights
from replaybank.adapters.ray.wire import Parcel, ParcelWriter
from replaybank.collection import Collector, EpisodeQuota, StepBudget, as_vec_env
from replaybank.collection.goals import Goal
from replaybank.collection.loop import collect_until
from replaybank.envs.games import silence_emulator
from replaybank.envs.tensors import VecPyTorch


@dataclass(frozen=True)
class Job:
    """One call of a `Workers` method, which many requests serve."""

    number: int
    entropy: tuple[int, ...]
    deterministic: bool = False
    explores: bool = False
    sends_steps: bool = True
    transposed: frozenset[str | None] = frozenset()  # the images to send channel-first

    def seed(self, request: int) -> int:
        # Below 2**30, so that an emulator can add its index and still hold it in 31 bits.
        return int(np.random.SeedSequence(self.entropy, spawn_key=(request,)).generate_state(1)[0] >> 2)


class Actor:
    _env: VecEnv | None = None
    _collector: Collector
    _model: Any
    _version: int  # of the weights in `_model`

    def __init__(self, env_fn: Callable[..., Any], index: int) -> None:
        self._env_fn = env_fn
        self._index = index
        self._job: Job | None = None

    @property
    def env(self) -> VecEnv:
        """Built by the first request, so that a failure reaches the caller as that request's error."""
        if self._env is None:
            self._env = _build_env(self._env_fn, self._index)
        return self._env

    def describe(self) -> tuple[int, gym.Space, gym.Space, bool]:
        """The number of environments, their raw spaces, and whether they normalise observations."""
        source = Collector(self.env, None)
        normalize = unwrap_vec_normalize(self.env)
        normalizes = normalize is not None and normalize.norm_obs
        return source.num_envs, source.observation_space, source.action_space, normalizes

    def play_steps(
        self, job: Job, model: np.ndarray, weights: Weights | None, first_step: int, steps: int
    ) -> Parcel:
        """The transitions of `job` numbered from `first_step`. They continue the episodes in progress."""
        is_new = self._load_job(job, model)
        if weights is not None and weights.version != self._version:
            weights.load_into(self._model)
            self._set_statistics(weights.statistics)
            self._version = weights.version
        if job.explores:
            self._model.num_timesteps = first_step
        if is_new:
            # Each chunk has its own seed, so a restarted actor does not repeat what it has already sent.
            self._reset(job.seed(first_step))
        return self._play(job, StepBudget(steps))

    def play_episodes(
        self, job: Job, model: np.ndarray, first_episode: int, episodes: int, max_game_steps: int | None
    ) -> tuple[int, Parcel]:
        """One full episode in each of `episodes` environments. They are the same on any actor."""
        self._load_job(job, model)
        self._reset(job.seed(first_episode))
        return first_episode, self._play(job, EpisodeQuota(episodes, self.env.num_envs, max_game_steps))

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _load_job(self, job: Job, packed_model: np.ndarray) -> bool:
        if job == self._job:
            return False
        self._model, statistics = pickle.loads(packed_model.data)
        self._set_statistics(statistics)
        policy = Explorer(self._model) if job.explores else self._model
        self._collector = Collector(self.env, policy, deterministic=job.deterministic)
        self._job = job
        self._version = -1
        return True

    def _set_statistics(self, statistics: Any) -> None:
        if statistics is not None:
            unwrap_vec_normalize(self.env).obs_rms = statistics  # type: ignore[union-attr]

    def _reset(self, seed: int) -> None:
        set_random_seed(seed)
        if isinstance(self._model, BaseAlgorithm):
            self._model.action_space.seed(seed)
            if self._model.use_sde:
                explorer: Any = getattr(self._model, "actor", self._model.policy)
                explorer.reset_noise(self.env.num_envs)
        self._collector.reset(seed)

    def _play(self, job: Job, goal: Goal) -> Parcel:
        writer = ParcelWriter(self._collector, job.transposed)
        collect_until(self._collector, goal, [writer] if job.sends_steps else [])
        return Parcel(writer.parts, goal.returns)


def _build_env(env_fn: Callable[..., Any], index: int) -> VecEnv:
    silence_emulator()  # Importing it also registers the Atari games in this process.
    takes_index = "index_col_worker" in inspect.signature(env_fn).parameters
    env = env_fn(index_col_worker=index) if takes_index else env_fn()
    if isinstance(env, VecPyTorch):
        return env.venv
    if isinstance(env, gym.Env):
        monitored = is_wrapped(env, Monitor) or is_wrapped(env, RecordEpisodeStatistics)
        # SB3's logs need a Monitor, but one above life-loss episodes would report each life as an episode.
        if not monitored and not env.has_wrapper_attr("was_real_done"):
            env = Monitor(env)
    return as_vec_env(env)
