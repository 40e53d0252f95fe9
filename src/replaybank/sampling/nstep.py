"""The rewards and flags of a batch, over one step or several, with the arithmetic of SB3's buffers."""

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
    terminal: np.ndarray,
    discounts: np.ndarray,
) -> bool:
    """Walk on from each slot. False if an index is out of range."""
    rows, n_envs = rewards.shape
    for item in range(len(slots)):
        slot, env, steps = slots[item], envs[item], 0
        if not (-rows <= slot < rows and 0 <= env < n_envs):
            return False
        slot += rows if slot < 0 else 0
        while True:
            taken[item, steps] = rewards[slot, env]
            steps += 1
            done, timeout = dones[slot, env], timeouts[slot, env]
            if steps == taken.shape[1] or slot == newest or done or timeout or copysign(1, timeout) < 0:
                break
            slot = slot + 1 if slot + 1 < rows else 0
        last_slots[item], terminal[item, 0], discounts[item, 0] = slot, done * (1 - timeout), powers[steps]
    return True


@lru_cache(maxsize=16)
def _powers(gamma: float, n_steps: int) -> np.ndarray:
    return float(gamma) ** np.arange(n_steps + 1, dtype=np.float32)


def outcomes(
    slots: np.ndarray,
    envs: np.ndarray,
    newest: int,
    columns: tuple[np.ndarray, np.ndarray, np.ndarray],
    n_steps: int,
    gamma: float,
    normalize: Callable[[np.ndarray], np.ndarray] | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Sum up to `n_steps` rewards from each slot, stopping at an episode's end, a gap or the newest slot.

    `columns` are the rewards, dones and timeouts. Gives the sums and, for each sum's last step, its slot,
    whether it is terminal, and the discount with which to bootstrap from it.
    """
    powers, size = _powers(gamma, n_steps), len(slots)
    sums, last_slots = np.zeros((size, n_steps), np.float32), np.empty(size, np.int64)
    terminal, discounts = np.empty((size, 1), np.float32), np.empty((size, 1), np.float32)
    rewards, dones, timeouts = columns
    if not (rewards.shape == dones.shape == timeouts.shape and len(envs) == size):
        raise ValueError("The rewards, dones and timeouts of a buffer must keep one shape.")
    if not _follow(
        slots, envs, newest, rewards, dones, timeouts, powers, sums, last_slots, terminal, discounts
    ):
        raise IndexError(f"An index is out of range for a buffer of {len(rewards)} rows.")
    if normalize is not None:
        sums = normalize(sums)
    if n_steps > 1:
        sums = np.add.reduce(sums * powers[:-1], axis=1, keepdims=True)  # in NumPy's order, as SB3 adds
    return sums, last_slots, terminal, discounts
