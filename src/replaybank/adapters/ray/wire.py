"""A chunk of consecutive steps, as it travels from a worker: compressed, and in one piece."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces

from replaybank.bank.bank import Bank, ring_of
from replaybank.collection.sink import Sink
from replaybank.collection.step import Source, Step
from replaybank.envs.batches import copy_row, map_arrays

# A chunk is a list of parts, since an episode's length is not known in advance.
_PART_STEPS = 1024
# Decoded observations stay in the cache until the receiver has stored them.
_DECODED_BYTES = 1 << 20
_COLUMNS = ("actions", "rewards", "dones", "game_over", "scores")
_TERMINAL = "terminal_observation"


@dataclass(frozen=True)
class Chunk:
    parts: list[bytes]
    returns: list[float]
    """The scores of the full episodes that count."""
    episodes_cut_short: int = 0

    def steps(self) -> Iterator[Step]:
        for part in self.parts:
            yield from _decode(part)


class ChunkWriter(Sink):
    """Compresses steps into `parts` as they are played.

    A bank holds the observations. The other columns travel beside it in the dtypes that they came in, which
    need not be those of any space.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(None, None)
        self.parts: list[bytes] = []
        self._n_envs, self._space = source.num_envs, source.observation_space
        self._no_rewards, self._no_flags = np.zeros(self._n_envs, np.float32), np.zeros(self._n_envs, bool)
        self._rows: list[tuple[Any, ...]] = []

    def write(self, step: Step) -> None:
        if not self._rows:
            size = _PART_STEPS * self._n_envs
            no_action: spaces.Space = spaces.Tuple(())
            self._bank = Bank(size, self._space, no_action, n_envs=self._n_envs, autoreset="disabled", seed=0)
        self._bank.add(step.obs, (), self._no_rewards, step.next_obs, self._no_flags, self._no_flags)
        # The terminal observation is in `next_obs` already, compressed.
        infos = [info | {_TERMINAL: None} if _TERMINAL in info else info for info in step.infos]
        self._rows.append((*(getattr(step, name) for name in _COLUMNS), infos))
        if len(self._rows) == _PART_STEPS:
            self.end_run()

    def end_run(self) -> None:
        if self._rows:
            *columns, infos = zip(*self._rows, strict=True)
            part = self._bank, [np.stack(column) for column in columns], infos
            self.parts.append(zstandard.compress(pickle.dumps(part, pickle.HIGHEST_PROTOCOL)))
            self._rows = []


def _decode(part: bytes) -> Iterator[Step]:
    bank, columns, all_infos = pickle.loads(zstandard.decompress(part))
    n_envs, ids = bank.n_envs, bank.ids.reshape(len(all_infos), -1)
    stride = max(_DECODED_BYTES // (2 * n_envs * ring_of(bank).observation.nbytes), 1)
    for first in range(0, len(ids), stride):
        batch = bank.get(ids[first : first + stride].ravel())
        for offset, infos in enumerate(all_infos[first : first + stride]):
            of_step = itemgetter(slice(offset * n_envs, (offset + 1) * n_envs))
            obs, next_obs = map_arrays(of_step, batch.obs), map_arrays(of_step, batch.next_obs)
            for env, info in enumerate(infos):
                if _TERMINAL in info:
                    info[_TERMINAL] = copy_row(next_obs, env)
            others = {name: column[first + offset] for name, column in zip(_COLUMNS, columns, strict=True)}
            yield Step(obs, next_obs, infos=infos, **others)
