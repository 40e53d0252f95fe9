"""The rewards and flags of a batch, over one step or several, with the arithmetic of SB3's buffers."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import kernel
from replaybank.sampling.chain import FIRST, NONE, TERMINATED, Chain, successor

MAX_STEPS = 1 << 16
_MOST_AT_ONCE = 1 << 18  # steps of all the windows that are worked on together
_NO_LIMITS = np.zeros(0, np.int64)


class Windows(NamedTuple):
    """Each member has an entry for each window."""

    places: np.ndarray  # of its first observation, and of its last step's next observation
    slots: np.ndarray  # of its first step
    rewards: np.ndarray  # the discounted sum, as a column
    terminal: np.ndarray  # 1.0 if its last step terminated, else 0.0, as a column
    discounts: np.ndarray  # gamma ** steps, as a column
    endings: np.ndarray  # its last step's marks, without FIRST


@kernel
def _follow(
    numbers: np.ndarray,
    marks: np.ndarray,
    links: np.ndarray,
    n_envs: int,
    count: int,
    stops: int,
    limits: np.ndarray,
    rewards: np.ndarray,
    powers: np.ndarray,
    places: np.ndarray,
    slots: np.ndarray,
    taken: np.ndarray,
    terminal: np.ndarray,
    discounts: np.ndarray,
    endings: np.ndarray,
) -> None:
    for item in range(len(numbers)):
        number, steps = numbers[item], 0
        limit = min(limits[item], taken.shape[1]) if len(limits) else taken.shape[1]
        slot = slots[item] = number % len(marks)
        places[item, 0] = max(2 * number, NONE)
        while True:
            taken[item, steps] = rewards[slot]
            steps += 1
            if steps >= limit or marks[slot] & stops or number < 0:
                break
            following = successor(number, slot, links, n_envs, count)
            if following == NONE:
                break
            number, slot = following, following % len(marks)
        places[item, 1] = max(2 * number + 1, NONE)
        terminal[item, 0], discounts[item, 0] = (marks[slot] & TERMINATED) != 0, powers[steps]
        endings[item] = marks[slot] & ~FIRST


@lru_cache(maxsize=16)
def _powers(gamma: float, n_steps: int) -> np.ndarray:
    return float(gamma) ** np.arange(n_steps + 1, dtype=np.float32)


def parts(size: int, n_steps: int) -> list[slice]:
    """A batch of windows, cut so that an array with every step of one part stays small."""
    most = _MOST_AT_ONCE // n_steps
    return [slice(start, start + most) for start in range(0, size, most)]


def follow(
    numbers: np.ndarray,
    chain: Chain,
    stops: int,
    rewards: np.ndarray,
    n_steps: int,
    gamma: float,
    limits: np.ndarray = _NO_LIMITS,
    normalize: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Windows:
    """Sum up to `n_steps` rewards from each transition, as far as a mark in `stops` or the newest step.

    A negative number stands for a slot that has not been written. `limits` can shorten each window further.
    """
    powers, size = _powers(gamma, n_steps), len(numbers)
    if size * n_steps > _MOST_AT_ONCE:
        found = [
            follow(numbers[part], chain, stops, rewards, n_steps, gamma, limits[part], normalize)
            for part in parts(size, n_steps)
        ]
        return Windows(*map(np.concatenate, zip(*found, strict=True)))
    places, slots, endings = np.empty((size, 2), np.int64), np.empty(size, np.int64), np.empty(size, np.uint8)
    sums = np.zeros((size, n_steps), np.float32)
    terminal, discounts = np.empty((size, 1), np.float32), np.empty((size, 1), np.float32)
    _follow(
        numbers, chain.marks, chain.links, chain.n_envs, chain.count, stops, limits, rewards, powers,
        places, slots, sums, terminal, discounts, endings,
    )  # fmt: skip
    if normalize is not None:
        sums = normalize(sums)
    if n_steps > 1:
        sums = np.add.reduce(sums * powers[:-1], axis=1, keepdims=True)  # in NumPy's order, as SB3 adds
    return tuple.__new__(Windows, (places, slots, sums, terminal, discounts, endings))  # half the time
