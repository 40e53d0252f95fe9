"""SB3 names a transition by its row and environment. A ring names it by its number."""

import numpy as np

from replaybank.bank.ring import Ring
from replaybank.codec.machine import inline, kernel
from replaybank.sampling.chain import BROKEN, CUT
from replaybank.storage.base import NEXT, NOWHERE, OBS


@inline
def number_in(slot: int, capacity: int, count: int) -> int:
    """The transition in a slot; negative if none has been written."""
    written = count % capacity
    return count - written + slot - (0 if slot < written else capacity)


@kernel
def _number(
    rows: np.ndarray, envs: np.ndarray, n_envs: int, capacity: int, count: int, out: np.ndarray
) -> bool:
    for i in range(len(rows)):
        slot = rows[i] * n_envs + (envs[i] if len(envs) else 0)
        if not -(capacity // n_envs) <= rows[i] < capacity // n_envs:
            return False
        out[i] = number_in(slot + (capacity if slot < 0 else 0), capacity, count)
    return True


def numbers_at(rows: np.ndarray, envs: np.ndarray, n_envs: int, capacity: int, count: int) -> np.ndarray:
    """The transitions in these int64 rows and environments; negative where none has been written.

    Rows may count from the end. With one environment, `envs` may be empty.
    """
    numbers = np.empty(len(rows), np.int64)
    if not _number(rows, envs, n_envs, capacity, count, numbers):
        raise IndexError(f"An index is out of range for a buffer of {capacity // n_envs} rows.")
    return numbers


def gap_marks(ring: Ring) -> int:
    """The marks that stop an n-step return where SB3's flags would not.

    If no `obs` has ever equalled the previous `next_obs`, as when a test adds random arrays, a difference
    between them says nothing about episodes.
    """
    return CUT | BROKEN if ring.boundaries.chained else CUT


def shared_places(ring: Ring, numbers: np.ndarray) -> np.ndarray:
    """Where SB3's `optimize_memory_usage` finds both observations of these transitions.

    Its next observation is whatever the following row holds, even after an episode's end, and the newest
    hides the row that will be written next. Only at a gap, where SB3 would be wrong, is the true one taken
    instead.
    """
    n_envs, capacity, count = ring.schema.n_envs, ring.schema.capacity, ring.count

    def shown(numbers: np.ndarray) -> np.ndarray:
        numbers = count + n_envs - 1 - (count + n_envs - 1 - numbers) % capacity
        return np.maximum(
            np.where(numbers < count, 2 * numbers + OBS, 2 * (numbers - n_envs) + NEXT), NOWHERE
        )

    is_gap = (ring.boundaries.marks[numbers % capacity] & gap_marks(ring) != 0) & (numbers >= ring.oldest)
    return np.stack([shown(numbers), np.where(is_gap, 2 * numbers + NEXT, shown(numbers + n_envs))], axis=1)
