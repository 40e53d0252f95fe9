"""Where SB3's rows differ from a ring's transitions."""

import numpy as np

from replaybank.bank.ring import Ring
from replaybank.sampling.chain import BROKEN, CUT
from replaybank.storage.base import NEXT, NOWHERE, OBS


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
