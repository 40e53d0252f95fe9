"""n-step returns, with the arithmetic of SB3's NStepReplayBuffer."""

from collections.abc import Callable
from functools import lru_cache
from math import copysign

import numpy as np

from replaybank.codec.machine import kernel

# A gap follows a transition whose episode was abandoned, as by a reset with no `done`. It is kept as a
# negative zero in `timeouts`: equal to SB3's zero in every calculation, free, and overwritten with its row.
GAP = np.float32(-0.0)


@kernel
def _follow(
    slots: np.ndarray,
    envs: np.ndarray,
    newest: int,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    powers: np.ndarray,
    taken: np.ndarray,
    last_slots: np.ndarray,
    discounts: np.ndarray,
) -> None:
    for item in range(len(slots)):
        slot, env, steps = slots[item], envs[item], 0
        while True:
            taken[item, steps] = rewards[slot, env]
            steps += 1
            timeout = timeouts[slot, env]
            if (
                steps == taken.shape[1]
                or slot == newest
                or dones[slot, env]
                or timeout
                or copysign(1, timeout) < 0
            ):
                break
            slot = slot + 1 if slot + 1 < len(rewards) else 0
        last_slots[item], discounts[item, 0] = slot, powers[steps]


@lru_cache(maxsize=16)
def _powers(gamma: float, n_steps: int) -> np.ndarray:
    return float(gamma) ** np.arange(n_steps + 1, dtype=np.float32)


def returns(
    slots: np.ndarray,
    envs: np.ndarray,
    newest: int,
    columns: tuple[np.ndarray, np.ndarray, np.ndarray],
    n_steps: int,
    gamma: float,
    normalize: Callable[[np.ndarray], np.ndarray] | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum up to `n_steps` rewards from each slot, stopping at an episode's end, a gap or the newest slot.

    `columns` are the rewards, dones and timeouts, and the caller has checked the indices against them. Gives
    the sums, the slot of each sum's last step, and the discount with which to bootstrap from that step.
    """
    powers, size = _powers(gamma, n_steps), len(slots)
    taken, last_slots = np.zeros((size, n_steps), np.float32), np.empty(size, np.int64)
    discounts = np.empty((size, 1), np.float32)
    _follow(slots, envs, newest, *columns, powers, taken, last_slots, discounts)
    if normalize is not None:
        taken = normalize(taken)
    return np.add.reduce(taken * powers[:-1], axis=1, keepdims=True), last_slots, discounts
