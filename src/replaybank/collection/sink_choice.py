"""Chooses the sink for each of a caller's buffers."""

from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, RolloutBuffer

from replaybank.collection.record_sink import RecordSink
from replaybank.collection.replay_sink import ReplaySink
from replaybank.collection.sink import Sink
from replaybank.collection.step import StepSource
from replaybank.records import BaseRecordBuffer


def list_buffers(buffer: Any) -> list[Any]:
    """None, one buffer or any iterable of them, as a list."""
    if buffer is None:
        return []
    if isinstance(buffer, (BaseBuffer, BaseRecordBuffer)) or not isinstance(buffer, Iterable):
        return [buffer]
    buffers = list(buffer)
    if len(set(map(id, buffers))) < len(buffers):
        raise ValueError("The same buffer was given twice, and would store each step twice. List it once.")
    return buffers


def open_sink(buffer: Any, source: StepSource) -> Sink:
    """A sink for the steps of `source`. A buffer that cannot hold them is refused, and left unchanged."""
    if isinstance(buffer, ReplayBuffer):
        return ReplaySink(buffer, source.num_envs, source.observation_space, source.action_space)
    if isinstance(buffer, BaseRecordBuffer):
        return RecordSink(buffer, source.num_envs, source.observation_space)
    if isinstance(buffer, RolloutBuffer):
        raise TypeError(
            f"{type(buffer).__name__} is a rollout buffer: it needs the values and log-probabilities of the "
            "policy being trained, and its algorithm empties it before each rollout. Pass a replay buffer "
            "or a record buffer."
        )
    raise TypeError(f"Expected a replay buffer or a record buffer, not {type(buffer).__name__}.")
