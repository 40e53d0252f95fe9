"""Episode statistics for SB3's log, for loops whose environment has no Monitor."""

from typing import Any

import numpy as np

from replaybank.agent.batches import Outcome


class EpisodeStats:
    """Does the job of the Monitor that `learn()` would have added, until a real one shows itself."""

    def __init__(self, n_envs: int) -> None:
        self._returns = np.zeros(n_envs)
        self._lengths = np.zeros(n_envs, dtype=int)
        self._monitored = False

    def count(self, outcome: Outcome) -> None:
        """Add `info["episode"]` wherever the step finished a game."""
        self._returns += outcome.rewards
        self._lengths += 1
        self._monitored |= any("episode" in info for info in outcome.infos)
        for env in np.flatnonzero(outcome.dones).tolist():
            # With lives left, the game goes on, and a Monitor may yet report it.
            if outcome.timeouts[env] or not outcome.infos[env].get("lives"):
                outcome.infos[env].update(self._finish(env))

    def cut(self) -> list[dict[str, Any]]:
        """Finish the episodes in progress, and return their infos."""
        return [self._finish(env) for env in np.flatnonzero(self._lengths).tolist()]

    def _finish(self, env: int) -> dict[str, Any]:
        episode = {"r": float(self._returns[env]), "l": int(self._lengths[env])}
        self._returns[env] = self._lengths[env] = 0
        return {} if self._monitored else {"episode": episode}
