"""Counts the return and length of the episode in progress in each environment of a vector."""

import numpy as np


class ReturnCounter:
    """Running sums, which the owner finishes or clears when an episode ends."""

    def __init__(self, n_envs: int) -> None:
        self.returns = np.zeros(n_envs)
        self.lengths = np.zeros(n_envs, dtype=np.int64)

    def add(self, rewards: np.ndarray, length: int = 1) -> None:
        self.returns += rewards
        self.lengths += length

    def finish(self, index: int) -> dict[str, float]:
        """Clear one environment's sums, and return them in the form of Monitor's `info["episode"]`."""
        episode = {"r": float(self.returns[index]), "l": int(self.lengths[index])}
        self.clear(index)
        return episode

    def clear(self, envs: int | slice | np.ndarray = slice(None)) -> None:
        self.returns[envs] = 0
        self.lengths[envs] = 0
