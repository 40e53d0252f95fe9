"""Collection, evaluation and training with workers on Ray. Ray is imported when the first ones start."""

from replaybank._extras import check_installed

check_installed("stable_baselines3", "ray")

from replaybank.adapters.ray.workers import Workers
from replaybank.envs.supervised import WorkerError

__all__ = ["WorkerError", "Workers"]
