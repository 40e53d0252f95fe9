"""Scores an agent on full episodes: during a run, at its end, and afterwards."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from math import pi, sqrt
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from replaybank._files import replacing
from replaybank._scores import cut_flags
from replaybank.collection import MAX_GAME_STEPS
from replaybank.evaluation import eval_model
from replaybank.runs.config.settings import Settings
from replaybank.runs.environments import build_env, is_atari
from replaybank.runs.folder import BEST_CUT, BEST_SCORE, RunFolder
from replaybank.runs.logs import EVAL_CUT, EVAL_SCORE
from replaybank.runs.policies.saved_policy import SavedPolicy

_MOST_ENVS = 8


def evaluation_seed(settings: Settings, *, fresh: bool = False) -> int:
    """The first seed after the training environments'. A `fresh` one also skips the run's own evaluations."""
    assert settings.seed is not None and settings.n_envs
    return (settings.seed + settings.n_envs + fresh * _MOST_ENVS) % (2**31 - _MOST_ENVS)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and afterwards put them back, so that training goes on undisturbed."""
    python = random.getstate()
    numpy = np.random.get_state()
    with th.random.fork_rng(range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
        random.seed(seed)
        np.random.seed(seed)
        th.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class _WithStepHook:
    """Acts as `agent` does, and calls a function before each step."""

    def __init__(self, agent: SavedPolicy, before_step: Callable[[], None]) -> None:
        self._agent = agent
        self._before_step = before_step

    def predict(self, obs: Any, state: Any, episode_start: np.ndarray, deterministic: bool) -> Any:
        self._before_step()
        return self._agent.predict(obs, state, episode_start, deterministic)


def play_episodes(
    settings: Settings,
    agent: SavedPolicy,
    env: VecEnv,
    episodes: int,
    before_step: Callable[[], None],
    max_game_steps: int | None = None,
) -> list[float]:
    assert settings.env_id
    agent.check_fits(env.observation_space, env.action_space)
    scores, _ = eval_model(
        episodes,
        env,
        _WithStepHook(agent, before_step),
        close_env=False,
        deterministic=not is_atari(settings.env_id),  # A deterministic Atari policy can loop forever.
        max_game_steps=max_game_steps or MAX_GAME_STEPS,
    )
    return scores


def evaluation_env(settings: Settings, episodes: int, seed: int) -> VecEnv:
    return build_env(settings, min(episodes, _MOST_ENVS), seed)


def score(
    settings: Settings, agent: SavedPolicy, episodes: int, seed: int, max_game_steps: int | None = None
) -> list[float]:
    """The scores of `episodes` full episodes, in new environments."""
    with seeded(seed), closing(evaluation_env(settings, episodes, seed)) as env:
        return play_episodes(settings, agent, env, episodes, lambda: None, max_game_steps)


def confidence_interval(scores: list[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. One score has none."""
    if len(scores) < 2:
        return None
    freedom = len(scores) - 1
    # With t = sqrt(freedom) * tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    edges = np.linspace(0, pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    t = sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    mean = np.mean(scores)
    margin = t * np.std(scores, ddof=1) / sqrt(len(scores))
    return float(mean - margin), float(mean + margin)


class _StoppingError(Exception):
    pass


class PeriodicEvaluation(BaseCallback):
    """Scores the model every `eval_every` steps, logs the score, and keeps the best model."""

    def __init__(
        self, settings: Settings, folder: RunFolder, log: Logger, stopping: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._settings = settings
        self._folder = folder
        self._log = log
        self._stopping = stopping
        # Kept open for the whole run: closing a pygame environment shuts pygame down for the others too.
        self._env: VecEnv | None = None

    def _on_training_start(self) -> None:
        self._scored_at = self.model.num_timesteps

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        every = self._settings.eval_every
        steps = self.model.num_timesteps
        assert every
        if steps // every > self._scored_at // every:
            self._scored_at = steps
            with suppress(_StoppingError):
                self.record(self.model, self._score())

    def _score(self) -> list[float]:
        settings = self._settings
        seed = evaluation_seed(self._settings)
        assert settings.eval_episodes
        with seeded(seed):
            self._env = self._env or evaluation_env(settings, settings.eval_episodes, seed)
            self._env.seed(seed)
            agent = SavedPolicy.of(self.model)
            return play_episodes(settings, agent, self._env, settings.eval_episodes, self._poll)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _poll(self) -> None:
        if self._stopping():  # A scheduler allows only seconds for the checkpoint.
            raise _StoppingError

    def record(self, model: Any, scores: list[float]) -> None:
        mean = float(np.mean(scores))
        cut = sum(cut_flags(scores))
        best = self._folder.read_best()
        self._log.record(EVAL_SCORE, mean)
        self._log.record(EVAL_CUT, cut)
        self._log.dump(model.num_timesteps)
        if best is None or mean >= best.score:
            # Inside the model's file, so that a kill cannot separate the two.
            vars(model).update({BEST_SCORE: mean, BEST_CUT: cut})
            try:
                with replacing(self._folder.best_model) as partial, partial.open("wb") as file:
                    model.save(file)
            finally:
                delattr(model, BEST_SCORE)
                delattr(model, BEST_CUT)
