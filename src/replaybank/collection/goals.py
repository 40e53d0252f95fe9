"""When to stop collecting, and which episodes count."""

from typing import Any

import numpy as np

from replaybank._arguments import whole_number
from replaybank._scores import CutScore
from replaybank.collection.scores import Scoreboard
from replaybank.collection.step import Step


def whole_rows(name: str, steps: Any, n_envs: int) -> int:
    """Check a number of transitions for `n_envs` environments to collect."""
    number = whole_number(name, steps, 0)
    if number % n_envs:
        below = number - number % n_envs
        raise ValueError(
            f"{n_envs} environments step together, so they cannot take exactly {number} steps. "
            f"Use {name}={below} or {below + n_envs}."
        )
    return number


class Goal:
    """Counts up to `total`, and keeps the scores of the full episodes that count."""

    unit = ""

    def __init__(self, total: int) -> None:
        self.total = total
        self.progress = 0
        self.returns: list[float] = []

    def count(self, step: Step, scoreboard: Scoreboard) -> bool:
        """Count one step. Returns whether the environments must be reset before the next."""
        raise NotImplementedError


class StepBudget(Goal):
    """A number of transitions. Every full episode that ends within them counts."""

    unit = "step"

    def count(self, step: Step, scoreboard: Scoreboard) -> bool:
        self.progress += len(step.dones)
        self.returns += [_score(step, env) for env in np.flatnonzero(step.game_over).tolist()]
        return False


class EpisodeQuota(Goal):
    """A number of full episodes, with a fixed share for each environment so as not to favour short ones."""

    unit = "episode"

    def __init__(self, episodes: int, n_envs: int, max_game_steps: int | None) -> None:
        super().__init__(episodes)
        self._owed = (episodes + np.arange(n_envs)) // n_envs
        self._limit = np.inf if max_game_steps is None else whole_number("max_game_steps", max_game_steps, 1)
        self.max_game_steps = max_game_steps
        # A VecEnv cannot reset one environment. So one that reached the step limit continues, uncounted,
        # until its episode ends or no other environment has an episode that counts.
        self._overrun = np.zeros(n_envs, dtype=bool)

    def count(self, step: Step, scoreboard: Scoreboard) -> bool:
        counting = (self._owed > 0) & ~self._overrun
        at_limit = counting & (scoreboard.game_steps >= self._limit)
        for env in np.flatnonzero(at_limit | (counting & step.game_over)).tolist():
            self.returns.append(scoreboard.score_so_far(env) if at_limit[env] else _score(step, env))
            self._owed[env] -= 1
        self.progress = len(self.returns)
        self._overrun = (self._overrun & ~step.game_over) | at_limit
        stuck = self.progress < self.total and bool(self._overrun[self._owed > 0].all())
        if stuck:
            self._overrun[:] = False
        return stuck


def _score(step: Step, env: int) -> float:
    # A time limit is how Pendulum ends, but an Atari episode that reaches one is unfinished.
    info = step.infos[env]
    is_cut = info.get("TimeLimit.truncated") and "lives" in info
    return CutScore(step.scores[env]) if is_cut else float(step.scores[env])
