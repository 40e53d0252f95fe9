"""Any buffer's steps in the order that they were played, cut into episodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank.buffers.record import BaseRecordBuffer


@dataclass(frozen=True)
class Episodes:
    """One entry for each episode: first those that ended, in that order, then those that did not."""

    envs: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray
    ended: np.ndarray
    # It ended, and the ring has not overwritten its beginning.
    whole: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)


class Timeline:
    """`rewards` and `actions` are indexed `[time, env]`. Time 0 is the oldest step in the buffer."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self.is_record = isinstance(buffer, BaseRecordBuffer)
        if self.is_record:
            self.n_envs, self.transitions = 1, len(buffer)
            self.capacity: int | None = getattr(buffer, "max_size", None)
            rows = 0 if self.capacity is None else len(buffer)
        else:
            self.n_envs, rows = buffer.n_envs, buffer.size()
            self.transitions, self.capacity = rows * self.n_envs, buffer.buffer_size * self.n_envs
        full = self.transitions == self.capacity
        self._slots = np.roll(np.arange(rows), -buffer.pos if full else 0)
        if full and getattr(buffer, "optimize_memory_usage", False):
            self._slots = self._slots[1:]  # Its observation has made way for the newest next observation.
        self.rewards, self.actions = self._column(buffer.rewards), self._column(buffer.actions)
        self.episodes = self._cut()

    def __len__(self) -> int:
        return len(self._slots)

    def _column(self, array: np.ndarray | None) -> np.ndarray:
        if array is None:
            return np.zeros((0, 1))
        return array[self._slots, None] if self.is_record else array[self._slots]

    def _cut(self) -> Episodes:
        if self.is_record:  # A record does not say where episodes end.
            dones = gaps = np.zeros(self.rewards.shape, bool)
        else:
            dones, gaps = self._column(self._buffer.dones) != 0, self._column(self._buffer.gaps)
        last = dones | gaps
        last[-1:] = True
        # With the environments laid end to end, each episode starts where the one before it stopped.
        envs, ends = np.nonzero(last.T)
        stops = envs * len(self) + ends + 1
        lengths = np.diff(stops, prepend=0)
        returns = np.add.reduceat(self.rewards.T.ravel().astype(float), stops - lengths)
        starts, ended = ends + 1 - lengths, dones[ends, envs]
        from_the_first_step = self.is_record or not self._buffer.bank.ids[:1].any()
        whole = ended & ((starts > 0) | from_the_first_step)
        order = np.lexsort((envs, ends, ~ended))
        return Episodes(*(each[order] for each in (envs, starts, lengths, returns, ended, whole)))

    def observation_shapes(self) -> dict[str | None, tuple[int, ...]]:
        """By key. An observation that is no Dict has the one key None."""
        skip = 1 if self.is_record else 2
        return {key: tuple(array.shape[skip:]) for key, array in self._arrays(False).items()}

    def _arrays(self, following: bool) -> dict[str | None, Any]:
        if self.is_record:
            return {} if self._buffer.frames is None else {None: self._buffer.frames}
        arrays = self._buffer.next_observations if following else self._buffer.observations
        if arrays is None:
            return {}
        return dict(arrays) if isinstance(arrays, dict) else {None: arrays}

    def observations(
        self, key: str | None, times: np.ndarray, envs: Any, following: bool = False
    ) -> np.ndarray:
        """Decode the observations at these times, or the next observations that followed them."""
        array, slots = self._arrays(following)[key], self._slots[times]
        return np.asarray(
            array[slots] if self.is_record else array[slots, np.broadcast_to(envs, slots.shape)]
        )

    @property
    def keeps_last_observations(self) -> bool:
        return not self.is_record and not self._buffer.optimize_memory_usage
