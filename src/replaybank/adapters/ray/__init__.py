"""Collection, evaluation and training with workers on Ray. Ray is imported when the first ones start."""

from replaybank.adapters.ray.workers import Workers
from replaybank.envs.supervised import WorkerError

__all__ = ["WorkerError", "Workers"]
