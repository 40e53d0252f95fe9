"""Sums of rewards that have several entries, or whose steps have discounts of their own.

`n_step` and `returns` have the quicker sums of plain rewards. These give their results in the same form.
"""

from functools import partial
from typing import cast

import numpy as np

from replaybank import _core
from replaybank.sampling import n_step
from replaybank.sampling.chain import FIRST, NONE, TERMINATED, Chain

_ONES = np.zeros(0, np.float32)  # as the core takes them


def _sums(chain: Chain, paths: tuple[np.ndarray, ...], gamma: float, sums: np.ndarray) -> np.ndarray:
    """Add each path's rewards to its row of `sums`, and give its discounts."""
    steps, ends, joins = paths
    slots = steps % len(chain.index.flags)
    discounts = chain.discounts.take(steps, slots) if chain.schema.has_discounts else _ONES
    return _core.sum_paths(ends, joins, chain.rewards.take(steps, slots), discounts, gamma, sums)


def _follow(
    n_steps: int, gamma: float, chain: Chain, numbers: np.ndarray, *unused: object
) -> n_step.Outcomes:
    if len(parts := n_step.parts(len(numbers), n_steps)) > 1:
        found = [_follow(n_steps, gamma, chain, numbers[part]) for part in parts]
        return cast(n_step.Outcomes, tuple(map(np.concatenate, zip(*found, strict=True))))
    flags = chain.index.flags
    steps, ends, _ = paths = _core.paths_ahead(chain, numbers, n_steps)
    sums = np.zeros((len(numbers), *chain.schema.reward_shape, 1))
    discounts = _sums(chain, paths, gamma, sums).astype(np.float32)
    lasts = steps[ends - 1]
    places = np.empty((len(numbers), 2), np.int64)
    places[:, 0] = 2 * numbers
    places[:, 1] = 2 * lasts + 1
    endings = flags[lasts % len(flags)] & ~np.uint8(FIRST)
    terminal = (endings[:, None] & TERMINATED != 0).astype(np.float32)
    return places, numbers % len(flags), sums.astype(np.float32), terminal, discounts, endings


def follower(n_steps: int, gamma: float) -> n_step.Follower:
    """Its sums end with their episodes, and take no limits. A reward's axes come before the column's."""
    return partial(_follow, n_steps, gamma)


def to_end(chain: Chain, numbers: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray, int]:
    """As `_core.sum_to_end`."""
    numbers, places = np.unique(numbers, return_inverse=True)
    steps, ends, joins = paths = _core.paths_to_end(chain, numbers)
    finals = np.where(joins == NONE, np.arange(len(joins)), joins)  # the path that reaches each one's end
    while (finals != (further := finals[finals])).any():
        finals = further
    lasts = steps[ends - 1][finals]
    sums = chain.index.final_rewards_of(lasts).astype(np.float64)
    _sums(chain, paths, gamma, sums)
    return sums[places], lasts[places], len(steps)
