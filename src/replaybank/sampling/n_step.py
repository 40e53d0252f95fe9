"""The rewards and flags of a batch, over one step or several, with the arithmetic of SB3's buffers."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import cast

import numpy as np

from replaybank import _core
from replaybank.sampling.chain import Chain

MAX_STEPS = 1 << 16
NO_LIMITS = np.zeros(0, np.int64)
_MOST_AT_ONCE = 1 << 18  # steps of all the sums that are worked on together

# Each has an entry for each transition:
# - the places of its observation, and of its last step's next observation
# - its slot
# - the discounted sum of its rewards, as a column
# - 1.0 if its last step terminated, or else 0.0, as a column
# - gamma to the power of its steps, as a column
# - its last step's flags, without FIRST
Outcomes = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
Normalize = Callable[[np.ndarray], np.ndarray]
# Takes a chain, transitions, the flags that end a sum, and NO_LIMITS or the most steps for each. A sum also
# ends at the newest step. A negative number stands for a slot that has not been written.
Follower = Callable[[Chain, np.ndarray, int, np.ndarray], Outcomes]


def parts(size: int, n_steps: int) -> list[slice]:
    """A batch, cut so that an array with every step of one part stays small."""
    most = _MOST_AT_ONCE // n_steps
    return [slice(start, start + most) for start in range(0, size, most)]


@lru_cache(maxsize=16)
def _powers(n_steps: int, gamma: float) -> np.ndarray:
    return float(gamma) ** np.arange(n_steps + 1, dtype=np.float32)


def _summed(
    powers: np.ndarray,
    normalize: Normalize | None,
    chain: Chain,
    numbers: np.ndarray,
    stops: int,
    limits: np.ndarray,
) -> Outcomes:
    n_steps = len(powers) - 1
    if len(numbers) * n_steps > _MOST_AT_ONCE:
        found = [
            _summed(powers, normalize, chain, numbers[part], stops, limits[part])
            for part in parts(len(numbers), n_steps)
        ]
        return cast(Outcomes, tuple(map(np.concatenate, zip(*found, strict=True))))
    places, slots, rewards, terminal, discounts, endings = _core.follow(powers, chain, numbers, stops, limits)
    if normalize is not None:
        rewards = normalize(rewards)
    if n_steps > 1:
        rewards = np.add.reduce(rewards * powers[:-1], axis=1, keepdims=True)  # in NumPy's order, as SB3 adds
    return places, slots, rewards, terminal, discounts, endings


@lru_cache(maxsize=16)
def follower(n_steps: int, gamma: float) -> Follower:
    """One step has nothing to sum."""
    powers = _powers(n_steps, gamma)
    return partial(_core.follow, powers) if n_steps == 1 else partial(_summed, powers, None)


def normalizing_follower(n_steps: int, gamma: float, normalize: Normalize) -> Follower:
    """It normalises each reward before the sum."""
    return partial(_summed, _powers(n_steps, gamma), normalize)


def limits_at_flags(
    dones: np.ndarray, timeouts: np.ndarray, numbers: np.ndarray, n_steps: int, n_envs: int
) -> np.ndarray:
    """In a ring of rows, the steps from each transition to the first whose entry in either array is set."""
    limits = np.ones(len(numbers), np.int64)
    for part in parts(len(numbers), n_steps):
        slots = (numbers[part, None] + n_envs * np.arange(n_steps)) % len(dones)
        stops = (dones[slots] != 0) | (timeouts[slots] != 0)
        stops[:, -1] = True
        limits[part] += stops.argmax(1)
    return limits
