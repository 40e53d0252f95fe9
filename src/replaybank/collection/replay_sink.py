"""Writes steps to a replay buffer, ours or SB3's, as SB3's own collection would."""

import warnings
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from replaybank.buffers.internals import add_coded, takes_coded
from replaybank.collection.action_scale import check_actions, note_scale, takes_scaled
from replaybank.collection.coded import CodedSteps, LazyStep, turned
from replaybank.collection.sink import Sink, max_staged_steps
from replaybank.collection.step import Observations, Step
from replaybank.schema import action_scales
from replaybank.schema.tree import mapped


def mark_gap(buffer: Any) -> None:
    """Tell a replay buffer that the next step added does not continue from its newest row."""
    if hasattr(buffer, "mark_gap"):
        buffer.mark_gap()
    elif buffer.size() == 0:
        return
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory")
            buffer.truncate_last_trajectory()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.handle_timeout_termination:
        buffer.timeouts[buffer.pos - 1, buffer.dones[buffer.pos - 1] == 0] = True
    elif isinstance(buffer, NStepReplayBuffer) or buffer.optimize_memory_usage:
        # The first never rewrites `timeouts`, so a mark there would outlive its row. The second is about
        # to lose this row's next observation. Both treat any timeout as terminal, and `learn()` does this.
        buffer.dones[buffer.pos - 1] = True


class ReplaySink(Sink):
    """Fills a buffer from as many environments as it has columns, or from a multiple of that.

    With a multiple, groups of environments take turns in long chunks. Taking turns at every step would
    leave no frames to share and no n-step returns.

    With no `action_space`, the actions come checked, and in the scale that the buffer stores.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        n_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space | None,
    ) -> None:
        super().__init__(buffer, buffer.buffer_size * buffer.n_envs)
        if n_envs % buffer.n_envs:
            raise ValueError(
                f"{n_envs} environments cannot fill a buffer with n_envs={buffer.n_envs}. "
                f"Use {buffer.n_envs} environments or a multiple of it."
            )
        if action_space is not None:
            check_actions(action_space, buffer)
        self.transposed = frozenset(_keys_to_transpose(observation_space, buffer.observation_space))
        stored = _parts(buffer.observation_space)
        alike = all(space.dtype == stored[key].dtype for key, space in _parts(observation_space).items())
        self._takes_coded = alike and list(stored) == list(_parts(observation_space)) and takes_coded(buffer)
        self._scales = action_space is not None and takes_scaled(buffer)
        self._groups = [slice(first, first + buffer.n_envs) for first in range(0, n_envs, buffer.n_envs)]
        step_bytes = 2 * n_envs * sum(map(_nbytes, _parts(observation_space).values()))
        # One turn of every group must fit the ring, or the last groups would push the first ones out.
        self._chunk_length = min(
            max_staged_steps(step_bytes), max(buffer.buffer_size // len(self._groups), 1)
        )
        self._staged: list[Step] = []
        self._in_chunk = False

    def _fits(self, steps: CodedSteps) -> bool:
        return self._takes_coded and steps.transposed == self.transposed

    def write_coded(self, steps: CodedSteps) -> None:
        if not self._fits(steps):
            super().write_coded(steps)
        elif len(self._groups) == 1:
            self._store_coded(steps, slice(0, len(steps)), self._groups[0], len(steps))
        else:
            for start in range(0, len(steps), self._chunk_length):
                for group in self._groups:
                    self._store_coded(
                        steps, slice(start, start + self._chunk_length), group, self._chunk_length
                    )
                    self._close_chunk()

    def _store_coded(self, steps: CodedSteps, coming: slice, envs: slice, count: int) -> None:
        """Store the first `count` of the `coming` steps."""
        self._open_chunk()
        start = perf_counter()
        now = slice(coming.start, coming.start + count)
        action, *others = (
            steps.columns[name][now, envs] for name in ("actions", "rewards", "dones", "timeouts")
        )
        numbers = steps.numbers[coming, envs].ravel()
        size = others[0].size
        columns = [self._scale(action.reshape(size, *action.shape[2:])), *(each.ravel() for each in others)]
        add_coded(self.buffer, steps.sides(numbers, size), steps.flags(numbers[:size]), columns)
        self.add_seconds += perf_counter() - start

    def write(self, step: Step) -> None:
        if len(self._groups) == 1:
            if isinstance(step, LazyStep) and self._fits(step.source):
                self._store_coded(step.source, slice(step.number, None), self._groups[0], 1)
            else:
                self._store(step, self._groups[0])
            return
        self._staged.append(step)
        if len(self._staged) == self._chunk_length:
            self.end_run()

    def end_run(self) -> None:
        staged = self._staged
        self._staged = []
        for group in self._groups:
            for step in staged:
                self._store(step, group)
            self._close_chunk()

    def _close_chunk(self) -> None:
        # SB3's memory-saving buffer is correct until the next row is added.
        waits = self.buffer.optimize_memory_usage and not hasattr(self.buffer, "mark_gap")
        if self._in_chunk and not waits:
            mark_gap(self.buffer)
        self._in_chunk = False

    def _open_chunk(self) -> None:
        if not self._in_chunk:
            if self._scales:
                note_scale(self.buffer, True)
            mark_gap(self.buffer)
            self._in_chunk = True

    def _store(self, step: Step, envs: slice) -> None:
        self._open_chunk()
        self._add(
            self._select(step.obs, envs),
            self._select(step.next_obs, envs),
            self._scale(step.actions[envs]),
            step.rewards[envs],
            step.dones[envs],
            step.infos[envs],
        )

    def _select(self, obs: Observations, envs: slice) -> Observations:
        return turned(mapped(lambda rows: rows[envs], obs), self.transposed, (0, 3, 1, 2))

    def _scale(self, actions: np.ndarray) -> np.ndarray:
        space: Any = self.buffer.action_space
        return action_scales.to_sb3(actions.reshape(-1, *space.shape), space) if self._scales else actions


def _parts(space: spaces.Space) -> dict[str | None, spaces.Space]:
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


def _nbytes(space: spaces.Space) -> int:
    return int(np.prod(space.shape or ())) * np.dtype(space.dtype).itemsize


def _keys_to_transpose(played: spaces.Space, stored: spaces.Space) -> set[str | None]:
    """A model built on channel-last images has a channel-first buffer. Any other difference is an error."""
    given = _parts(played)
    wanted = _parts(stored)
    mismatch = ValueError(
        f"The environment's raw observation space is {played}, which does not fit the buffer's, {stored}. "
        "Give the environment the wrappers that the buffer was built for, with any VecNormalize outermost."
    )
    if given.keys() != wanted.keys():
        raise mismatch
    transposed = set()
    for key, space in given.items():
        shape = space.shape or ()
        target = wanted[key]
        if not np.can_cast(np.dtype(space.dtype), np.dtype(target.dtype)):
            raise mismatch
        if shape != target.shape:
            if len(shape) != 3 or (shape[2], *shape[:2]) != target.shape:
                raise mismatch
            transposed.add(key)
    return transposed
