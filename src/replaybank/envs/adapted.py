"""What every foreign vector needs behind SB3's `VecEnv`: attribute access, and Monitor's scores and logs."""

import os
import time
from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices


class EpisodeLog:
    """Does the work of one `Monitor` for each environment of a vector, with the same files."""

    def __init__(
        self,
        n_envs: int,
        env_id: str | None,
        monitor_dir: str | os.PathLike[str] | None,
        start_index: int = 0,
    ) -> None:
        self._returns = np.zeros(n_envs)
        self._lengths = np.zeros(n_envs, dtype=np.int64)
        self._start = time.time()
        self._writers = []
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self._start, "env_id": str(env_id)}
            for rank in range(start_index, start_index + n_envs):
                self._writers.append(
                    ResultsWriter(os.path.join(monitor_dir, f"{rank}.{Monitor.EXT}"), header)
                )

    def add(self, rewards: np.ndarray, length: int = 1) -> None:
        self._returns += rewards
        self._lengths += length

    def score_so_far(self, index: int) -> float:
        return float(self._returns[index])

    def finish(self, index: int) -> dict[str, float]:
        """Log the episode of one environment, and return its `info["episode"]`."""
        episode = {
            "r": round(float(self._returns[index]), 6),
            "l": int(self._lengths[index]),
            "t": round(time.time() - self._start, 6),
        }
        if self._writers:
            self._writers[index].write_row(episode)
        self.clear(index)
        return episode

    def clear(self, index: int | slice = slice(None)) -> None:
        self._returns[index] = 0
        self._lengths[index] = 0

    def close(self) -> None:
        for writer in self._writers:
            writer.close()


class AdaptedVecEnv(VecEnv):
    """A vector that is one object, with no Python environment for each index. It keeps an `EpisodeLog`."""

    closed = False
    _scores: EpisodeLog

    def score_so_far(self, index: int) -> float:
        """The unclipped score of the game in progress in one environment."""
        return self._scores.score_so_far(index)

    @abstractmethod
    def reset_single_env(self, index: int) -> Any:
        """Start a new episode in one environment, and return its observation."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Cannot set {attr_name!r}: this vector has no single environments to reach.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        raise AttributeError(f"Cannot call {method_name!r}: this vector has no single environments to reach.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # Callers ask for Monitor to learn whether `info["episode"]` marks the true end of an episode.
        return [issubclass(Monitor, wrapper_class) for _ in self._get_indices(indices)]

    def _check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This vector is closed. Build a new one.")
