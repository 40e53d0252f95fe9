"""Steps whose observations were compressed where they were played, and are decoded only if they are read."""

import pickle
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import zstandard

from replaybank.bank.chunk import Chunk
from replaybank.bank.internals import Internals
from replaybank.collection.step import Observations, Step
from replaybank.envs.batches import copy_row
from replaybank.schema.tree import Tree, mapped, observation_tree
from replaybank.storage.segments import Coded, Segments

COLUMNS = ("actions", "rewards", "dones", "game_over", "scores")
TERMINAL = "terminal_observation"
_DECODED_BYTES = 1 << 20  # at once, so that they stay in the cache until they have been stored


def turned(obs: Observations, keys: Collection[str | None], axes: tuple[int, ...]) -> Observations:
    """With the axes of the images under these keys in another order. The key None stands for `obs` itself."""
    if isinstance(obs, dict):
        return {key: each.transpose(axes) if key in keys else each for key, each in obs.items()}
    return obs.transpose(axes) if None in keys else obs


@dataclass
class CodedSteps:
    """Consecutive steps of a vector. The columns keep the dtypes that they came in."""

    chunk: Chunk  # of the observations alone
    packed_space: bytes  # theirs, in the chunk
    transposed: frozenset[str | None]  # the images that it has channel-first, and the environment did not
    columns: dict[str, np.ndarray]  # COLUMNS and "timeouts", by step and environment
    packed_infos: bytes
    _decoded: tuple[range, list[Observations]] = (range(0), [])  # the steps decoded last, and their sides

    def __len__(self) -> int:
        return len(self.columns["dones"])

    @cached_property
    def numbers(self) -> np.ndarray:
        """The transitions in the chunk, by step and environment."""
        return np.arange(len(self.chunk)).reshape(len(self), -1)

    @cached_property
    def _tree(self) -> Tree:
        return observation_tree(pickle.loads(zstandard.decompress(self.packed_space)))

    def sides(self, numbers: np.ndarray, size: int) -> list[Any]:
        """The first `size` of these transitions, for a ring that will then be given the others."""
        return [
            Coded(each, numbers) if isinstance(each, Segments) else [side[numbers[:size]] for side in each]
            for each in Internals.contents(self.chunk).observations
        ]

    def flags(self, numbers: np.ndarray) -> np.ndarray:
        return Internals.contents(self.chunk).flags[numbers]

    def observations(self, step: int, side: int, ahead: bool = True) -> Observations:
        n_envs = self.numbers.shape[1]
        if step not in self._decoded[0]:
            tree = self._tree
            steps = range(
                step, min(step + 1 + ahead * _DECODED_BYTES // (2 * n_envs * tree.nbytes), len(self))
            )
            numbers = self.numbers[steps.start : steps.stop].ravel()
            arrays = [
                x.source.decoded(numbers) if isinstance(x, Coded) else x
                for x in self.sides(numbers, len(numbers))
            ]
            self._decoded = (
                steps,
                [
                    turned(tree.join(each), self.transposed, (0, 2, 3, 1))
                    for each in zip(*arrays, strict=True)
                ],
            )
        start = (step - self._decoded[0].start) * n_envs
        return mapped(lambda array: array[start : start + n_envs], self._decoded[1][side])

    def __iter__(self) -> Iterator["LazyStep"]:
        for step, infos in enumerate(pickle.loads(zstandard.decompress(self.packed_infos))):
            for env, info in enumerate(infos):
                if TERMINAL in info:
                    info[TERMINAL] = copy_row(self.observations(step, 1, ahead=False), env)
            yield LazyStep(self, step, infos)


class LazyStep(Step):
    def __init__(self, source: CodedSteps, number: int, infos: list[dict[str, Any]]) -> None:
        own = {name: source.columns[name][number] for name in COLUMNS}
        vars(self).update(own, source=source, number=number, infos=infos)

    source: CodedSteps
    number: int

    @property
    def obs(self) -> Observations:
        return self.source.observations(self.number, 0)

    @property
    def next_obs(self) -> Observations:
        return self.source.observations(self.number, 1)
