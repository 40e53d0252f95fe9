"""The base of our `VecEnv` adapters: attribute access, and Monitor's episode statistics and logs."""

import os
import time
from abc import abstractmethod
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from replaybank.envs.returns import ReturnCounter


class EpisodeLog(ReturnCounter):
    """Reports and logs each environment's episodes, in the same form and files as SB3's `Monitor`."""

    def __init__(
        self,
        n_envs: int,
        env_id: str | None,
        monitor_dir: str | os.PathLike[str] | None,
        start_index: int = 0,
    ) -> None:
        super().__init__(n_envs)
        self._start = time.time()
        self._writers = []
        if monitor_dir is not None:
            monitor_dir = os.path.expanduser(monitor_dir)
            header: dict[str, float | str] = {"t_start": self._start, "env_id": str(env_id)}
            for rank in range(start_index, start_index + n_envs):
                self._writers.append(
                    ResultsWriter(os.path.join(monitor_dir, f"{rank}.{Monitor.EXT}"), header)
                )

    def finish(self, index: int, reported: dict[str, float] | None = None) -> dict[str, float]:
        """Log one environment's episode, and return its `info["episode"]`.

        A return and length `reported` by a wrapper further in replace the ones counted here.
        """
        counted = super().finish(index)
        totals = reported or counted
        episode = {
            "r": round(float(totals["r"]), 6),
            "l": int(totals["l"]),
            "t": round(time.time() - self._start, 6),
        }
        if self._writers:
            self._writers[index].write_row(episode)
        return episode

    def close(self) -> None:
        for writer in self._writers:
            writer.close()


class AdaptedVecEnv(VecEnv):
    """A `VecEnv` over another library's vector. It keeps an `EpisodeLog` in place of SB3's `Monitor`."""

    closed = False
    _scores: EpisodeLog

    def score_so_far(self, index: int) -> float:
        """The unclipped score of one environment since its last full reset."""
        return float(self._scores.returns[index])

    @abstractmethod
    def reset_single_env(self, index: int) -> Any:
        """Start a new episode in one environment, and return its observation."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Cannot set {attr_name!r}: this vector does not expose its environments.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        raise AttributeError(f"Cannot call {method_name!r}: this vector does not expose its environments.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # Callers ask for Monitor to learn whether `info["episode"]` marks the true end of an episode.
        return [issubclass(Monitor, wrapper_class) for _ in self._get_indices(indices)]

    def _check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This vector is closed. Build a new one.")
