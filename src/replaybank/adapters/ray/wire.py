"""A run of consecutive steps, as it travels from a worker: compressed, and in one piece."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces

from replaybank.buffers.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
from replaybank.collection.sink import Sink
from replaybank.collection.step import Observations, Source, Step, map_arrays

# A run is a list of parts, since nobody knows beforehand how long a game will be.
_PART_STEPS = 1024
# Decoded observations stay in the cache until the receiver has stored them.
_DECODED_BYTES = 1 << 20
_COLUMNS = ("actions", "rewards", "dones", "game_over", "scores")
_TERMINAL = "terminal_observation"


@dataclass(frozen=True)
class Run:
    parts: list[bytes]
    returns: list[float]
    """The scores of the games that count."""
    games_cut_short: int = 0

    def steps(self) -> Iterator[Step]:
        for part in self.parts:
            yield from _decode(part)


class RunWriter(Sink):
    """Compresses steps into `parts` as they are played.

    A replay buffer holds the observations. The other columns go beside it, because it would round them.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(None, None)
        self.parts: list[bytes] = []
        self._n_envs, self._space = source.num_envs, source.observation_space
        self._blank = np.zeros(source.num_envs, np.float32)
        self._rows: list[tuple[Any, ...]] = []

    def write(self, step: Step) -> None:
        if not self._rows:
            cls = (
                CompressedDictReplayBuffer if isinstance(self._space, spaces.Dict) else CompressedReplayBuffer
            )
            size, no_action = _PART_STEPS * self._n_envs, spaces.Box(0, 1, (1,))
            self.buffer = cls(size, self._space, no_action, "cpu", self._n_envs, False, False)
        self.buffer.add(step.obs, step.next_obs, self._blank, self._blank, self._blank, step.infos)
        # The terminal observation is in `next_obs` already, compressed.
        infos = [info | {_TERMINAL: None} if _TERMINAL in info else info for info in step.infos]
        self._rows.append((*(getattr(step, name) for name in _COLUMNS), infos))
        if len(self._rows) == _PART_STEPS:
            self.end_run()

    def end_run(self) -> None:
        if self._rows:
            *columns, infos = zip(*self._rows, strict=True)
            part = self.buffer, [np.stack(column) for column in columns], infos
            self.parts.append(zstandard.compress(pickle.dumps(part, pickle.HIGHEST_PROTOCOL)))
            self._rows = []


def _decode(part: bytes) -> Iterator[Step]:
    buffer, columns, all_infos = pickle.loads(zstandard.decompress(part))
    space, views = buffer.observation_space, (buffer.observations, buffer.next_observations)
    arrays = views[0].values() if isinstance(space, spaces.Dict) else [views[0]]
    step_bytes = 2 * sum(view.size // len(view) * view.dtype.itemsize for view in arrays)
    stride = max(_DECODED_BYTES // step_bytes, 1)
    for first in range(0, len(all_infos), stride):
        rows = slice(first, min(first + stride, len(all_infos)))
        sides = [_read(view, rows, space) for view in views]
        for row in range(rows.start, rows.stop):
            obs, next_obs = (map_arrays(itemgetter(row - first), side) for side in sides)
            for env, info in enumerate(all_infos[row]):
                if _TERMINAL in info:
                    info[_TERMINAL] = map_arrays(lambda array, env=env: array[env].copy(), next_obs)  # type: ignore[misc]
            others = {name: column[row] for name, column in zip(_COLUMNS, columns, strict=True)}
            yield Step(obs, next_obs, infos=all_infos[row], **others)


def _read(view: Any, rows: slice, space: spaces.Space) -> Observations:
    if isinstance(space, spaces.Dict):
        return {key: _read(view[key], rows, part) for key, part in space.items()}
    # A buffer gives a Discrete observation one more axis than its environment does.
    return view[rows].reshape(-1, view.shape[1], *space.shape or ())
