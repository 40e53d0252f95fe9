"""Finding the steps at given offsets along a transition's episode: windows, its start, and its future."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from replaybank import _core
from replaybank.sampling.chain import Chain

MAX_OFFSET = 1 << 16


class OffsetPlan(NamedTuple):
    """Some lists of offsets, of which the first is for observations."""

    table: np.ndarray  # a row for each offset, lowest first, as `walks::Offset` in the core
    bounds: list[int]  # where each list begins among them all, and where the last ends
    rising: np.ndarray  # the places in the first list, by offset


def new_plan(lists: Sequence[Any]) -> OffsetPlan:
    widths = [len(each) for each in lists]
    bounds = np.cumsum([0, *widths])
    offsets = np.concatenate([np.asarray(each, np.int64) for each in lists])
    before = bounds[:-1].repeat(widths)
    table = np.stack([offsets, before, np.repeat(widths, widths), np.arange(len(offsets)) - before], axis=1)
    return OffsetPlan(
        table[offsets.argsort(kind="stable")], bounds.tolist(), offsets[: widths[0]].argsort(kind="stable")
    )


plan = lru_cache(maxsize=64)(new_plan)  # for tuples


class Spread(NamedTuple):
    """For each list of offsets, arrays of shape `(items, offsets)`."""

    numbers: list[np.ndarray]  # the nearest transition inside; for the first list, the observation's place
    slots: list[np.ndarray]
    masks: list[np.ndarray]
    is_terminal: np.ndarray  # for the first list


def spread(numbers: np.ndarray, offsets: OffsetPlan, pads_with_zeros: bool, chain: Chain) -> Spread:
    """A negative offset needs the chain's `back_links`, if it has links."""
    size = len(numbers)
    found, slots, masks, is_terminal = _core.spread(
        chain, numbers, offsets.table, offsets.bounds[1], pads_with_zeros
    )
    result = Spread([], [], [], is_terminal)
    for start, stop in pairwise(offsets.bounds):
        shape = size, stop - start
        result.numbers.append(np.ndarray(shape, np.int64, found, 8 * size * start))
        result.slots.append(np.ndarray(shape, np.int64, slots, 8 * size * start))
        result.masks.append(np.ndarray(shape, bool, masks, size * start))
    return result


def locate(numbers: np.ndarray, chain: Chain) -> np.ndarray:
    """Two rows: the oldest held transition of each one's episode, and the steps from there."""
    order = numbers.argsort()
    result = np.empty((2, len(numbers)), np.int64)
    result[:, order] = _core.episode_starts(chain, numbers[order])
    return result


def future(numbers: np.ndarray, gamma: float, chain: Chain, rng: np.random.Generator) -> np.ndarray:
    """For each, a transition of its episode from itself on, with weights `gamma ** distance`.

    A geometric draw modulo the steps that are left has just those weights, as a huge uniform one has equal
    ones.
    """
    draws = (
        rng.integers(1 << 62, size=len(numbers)) if gamma == 1 else rng.geometric(1 - gamma, len(numbers)) - 1
    )
    return _core.futures(chain, numbers, draws)
