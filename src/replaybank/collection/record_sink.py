"""Writes steps to a record buffer, one environment at a time, so that the record can be watched."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.collection.sink import Sink, max_staged_steps
from replaybank.collection.step import Step
from replaybank.records import BaseRecordBuffer

# From one environment's observation to its newest picture, height-width-channel.
View = Callable[[np.ndarray], np.ndarray]


class RecordSink(Sink):
    """Stages each environment's steps until its full episode ends or the staging limit is reached."""

    def __init__(self, buffer: BaseRecordBuffer, n_envs: int, observation_space: spaces.Space) -> None:
        super().__init__(buffer, getattr(buffer, "max_size", None))
        if buffer.features is not None:
            raise ValueError(
                "The record buffer expects features with each step, and collection has none to give. "
                "List only the frame's and the reward's types in its dtypes."
            )
        self._key: str | None = None
        self._view: View | None = None
        if buffer.keeps_frames:
            self._key, self._view = _find_picture(observation_space, buffer)
        self._staged: list[list[tuple[Any, ...]]] = [[] for _ in range(n_envs)]

    def write(self, step: Step) -> None:
        pictures = step.obs if self._key is None else step.obs[self._key]
        for env, staged in enumerate(self._staged):
            frame = None if self._view is None else self._view(pictures[env]).copy()
            staged.append((frame, step.rewards[env], step.actions[env]))
            longest = max_staged_steps(0 if frame is None else frame.nbytes * len(self._staged))
            if step.game_over[env] or len(staged) >= longest or len(self._staged) == 1:
                self._flush(env)

    def end_run(self) -> None:
        for env in range(len(self._staged)):
            self._flush(env)

    def _flush(self, env: int) -> None:
        staged = self._staged[env]
        self._staged[env] = []
        for record in staged:
            self._add(*record)


def _find_picture(space: spaces.Space, buffer: Any) -> tuple[str | None, View]:
    """The observation, or the first entry of a `Dict` observation, that has the buffer's resolution."""
    parts: dict[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    for key, part in parts.items():
        view = _view(part.shape or (), tuple(buffer.res), buffer.ch_num)
        if view is not None and np.can_cast(np.dtype(part.dtype), buffer.frames.dtype):
            return key, view
    raise ValueError(
        f"A record of {buffer.frames.dtype} with res={tuple(buffer.res)} and ch_num={buffer.ch_num} cannot "
        f"hold pictures from the observation space {space}. Give it the observation's dtype, height and "
        "width, and no more channels than it has, or use a FramelessRecordBuffer."
    )


def _view(shape: tuple[int, ...], res: tuple[int, ...], channels: int) -> View | None:
    if len(shape) == 4:  # Gymnasium stacks colour frames on a new first axis.
        view = _view(shape[1:], res, channels)
        return view and (lambda obs: view(obs[-1]))
    if shape == res and channels == 1:
        return lambda obs: obs[..., None]
    if len(shape) == 3 and shape[1:] == res and shape[0] >= channels:
        return lambda obs: obs[-channels:].transpose(1, 2, 0)
    if len(shape) == 3 and shape[:2] == res and shape[2] >= channels:
        return lambda obs: obs[..., -channels:]
    return None
