"""Keeps the raw score of each full episode, which spans all lives."""

from typing import Any

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, unwrap_vec_normalize, unwrap_vec_wrapper

from replaybank._scores import CutScore
from replaybank.envs.adapted import AdaptedVecEnv
from replaybank.envs.returns import ReturnCounter


def process_outcome(infos: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Read the scores of the full episodes that ended in one vector step, from Monitor's `info["episode"]`.

    :param infos: The infos that an SB3 `VecEnv` returned.
    :returns: The scores, `nan` where no episode ended or only a life was lost, and a mask of the valid ones.

    Example::

        env.reset()
        observations, rewards, dones, infos = env.step([0])
        scores, finished = process_outcome(infos)
    """
    finished = np.array([info.get("episode") is not None for info in infos], dtype=bool)
    scores = np.full(len(infos), np.nan)
    for env in np.flatnonzero(finished):
        scores[env] = np.asarray(infos[env]["episode"]["r"]).item()
    return scores, finished


class Scoreboard:
    """Tracks the full episode in progress in each environment."""

    def __init__(self, env: VecEnv) -> None:
        self._env = env
        # These wrappers sit below life-loss episodes and reward clipping, so they see the raw score.
        self._monitored = np.logical_or(
            env.env_is_wrapped(Monitor), env.env_is_wrapped(RecordEpisodeStatistics)
        )
        vec_monitor = unwrap_vec_wrapper(env, VecMonitor)
        self._reports_normalised = vec_monitor is not None and unwrap_vec_normalize(vec_monitor) is not None
        self._has_lives = env.has_attr("was_real_done")
        self._earlier_lives = np.zeros(env.num_envs)
        self._this_life = ReturnCounter(env.num_envs)
        self._lives = np.zeros(env.num_envs, dtype=int)
        self.game_steps = np.zeros(env.num_envs, dtype=int)

    def abandon_episodes(self) -> None:
        """Forget the episodes in progress, and make the environment's next `reset` a full one."""
        if self._has_lives:
            # Without this, `EpisodicLifeEnv.reset` would continue with the same lives and score.
            self._env.env_method("set_wrapper_attr", "was_real_done", True)
        self._clear(np.ones(self._env.num_envs, dtype=bool))

    def update(
        self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count one step, and return what `process_outcome` would if every environment had a Monitor."""
        self.game_steps += 1
        self._this_life.add(rewards)
        lost_life = self._lost_life(infos)
        if not dones.any():
            return np.full(len(dones), np.nan), np.zeros(len(dones), dtype=bool)
        reported, has_report = process_outcome(infos)
        trusted = has_report & (not self._reports_normalised)
        self._earlier_lives[dones] += np.where(trusted, reported, self._this_life.returns)[dones]
        self._this_life.clear(dones)
        game_over = dones & np.where(self._monitored, has_report, ~lost_life)
        scores = np.where(game_over, np.where(self._monitored, reported, self._earlier_lives), np.nan)
        self._clear(game_over)
        return scores, game_over

    def score_so_far(self, env: int) -> CutScore:
        """The score of a full episode that has not ended."""
        if isinstance(vector := self._env.unwrapped, AdaptedVecEnv):
            return CutScore(vector.score_so_far(env))  # It does Monitor's job itself, before any clipping.
        if self._env.env_is_wrapped(Monitor, env)[0] and self._env.has_attr("rewards"):
            return CutScore(sum(self._env.get_attr("rewards", env)[0]))
        return CutScore(self._earlier_lives[env] + self._this_life.returns[env])

    def _lost_life(self, infos: list[dict[str, Any]]) -> np.ndarray:
        if not self._has_lives:
            return np.zeros(len(infos), dtype=bool)
        before = self._lives
        self._lives = np.array([info.get("lives", 0) for info in infos])
        return (self._lives > 0) & (self._lives != before)

    def _clear(self, envs: np.ndarray) -> None:
        self._this_life.clear(envs)
        for counter in (self._earlier_lives, self._lives, self.game_steps):
            counter[envs] = 0
