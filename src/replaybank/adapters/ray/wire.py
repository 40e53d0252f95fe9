"""Consecutive steps as they travel from a worker: compressed, and in one piece."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces

from replaybank.bank.internals import Internals
from replaybank.collection.coded import COLUMNS, TERMINAL, CodedSteps, turned
from replaybank.collection.sink import Sink
from replaybank.collection.step import Step, StepSource
from replaybank.schema.schema import Schema

# A parcel is a list of parts, since an episode's length is not known in advance.
_PART_STEPS = 1024
_USUAL_CAPACITY = 1 << 20  # whether small images are compressed depends on it


@dataclass(frozen=True)
class Parcel:
    parts: list[CodedSteps]
    returns: list[float]
    """The scores of the full episodes that count."""

    def steps(self) -> Iterator[Step]:
        return chain.from_iterable(self.parts)


def _channel_first(space: Any, keys: frozenset[str | None], key: str | None = None) -> spaces.Space:
    if isinstance(space, spaces.Dict) and key is None:
        return spaces.Dict([(name, _channel_first(part, keys, name)) for name, part in space.items()])
    if key not in keys:
        return space
    return spaces.Box(space.low.transpose(2, 0, 1), space.high.transpose(2, 0, 1), dtype=space.dtype)


class ParcelWriter(Sink):
    """Compresses steps into `parts` as they are played.

    :param transposed: the images to turn channel-first, as the buffer that takes them will hold them
    """

    def __init__(self, source: StepSource, transposed: frozenset[str | None] = frozenset()) -> None:
        super().__init__(None, None)
        self.parts: list[CodedSteps] = []
        self.transposed = transposed
        self._space = _channel_first(source.observation_space, transposed)
        self._packed_space = zstandard.compress(
            pickle.dumps(self._space)
        )  # its bounds are as large as an image
        schema = Schema(_USUAL_CAPACITY, self._space, spaces.Tuple(()), source.num_envs)
        self._recorder = Internals.new_recorder(schema)
        self._no_rewards = np.zeros(source.num_envs, np.float32)
        self._no_flags = np.zeros(source.num_envs, bool)
        self._rows: list[tuple[Any, ...]] = []

    def write(self, step: Step) -> None:
        obs, next_obs = (turned(each, self.transposed, (0, 3, 1, 2)) for each in (step.obs, step.next_obs))
        self._recorder.add(obs, (), self._no_rewards, next_obs, step.dones, self._no_flags)
        # The terminal observation is in `next_obs` already, compressed.
        infos = [info | {TERMINAL: None} if TERMINAL in info else info for info in step.infos]
        timeouts = [bool(info.get("TimeLimit.truncated", False)) for info in infos]
        self._rows.append((*(getattr(step, name) for name in COLUMNS), timeouts, infos))
        if len(self._rows) == _PART_STEPS:
            self.end_run()

    def end_run(self) -> None:
        if self._rows:
            *columns, infos = zip(*self._rows, strict=True)
            named = dict(zip((*COLUMNS, "timeouts"), map(np.stack, columns), strict=True))
            packed = zstandard.compress(pickle.dumps(infos, pickle.HIGHEST_PROTOCOL))
            self.parts.append(
                CodedSteps(self._recorder.take(), self._packed_space, self.transposed, named, packed)
            )
            self._rows = []
