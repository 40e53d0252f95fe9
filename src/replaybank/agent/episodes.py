"""Episode statistics for SB3's log, for loops whose environment has no Monitor."""

from typing import Any

import numpy as np

from replaybank.agent.batches import Outcome
from replaybank.envs.returns import ReturnCounter


class EpisodeStats:
    """Replaces the Monitor that `learn()` would add, until an info shows that the environment has one."""

    def __init__(self, n_envs: int) -> None:
        self._counter = ReturnCounter(n_envs)
        self._monitored = False

    def count(self, outcome: Outcome) -> None:
        """Add `info["episode"]` wherever the step ended a full episode."""
        self._counter.add(outcome.rewards)
        self._monitored |= any("episode" in info for info in outcome.infos)
        for env in np.flatnonzero(outcome.dones).tolist():
            # With lives left, the full episode continues, and a Monitor may still report it.
            if outcome.timeouts[env] or not outcome.infos[env].get("lives"):
                outcome.infos[env].update(self._finish(env))

    def cut(self) -> list[dict[str, Any]]:
        """Finish the episodes in progress, and return their infos."""
        return [self._finish(env) for env in np.flatnonzero(self._counter.lengths).tolist()]

    def _finish(self, env: int) -> dict[str, Any]:
        episode = self._counter.finish(env)
        return {} if self._monitored else {"episode": episode}
