"""Keeping dead ends out of a batch: last steps that did not terminate, and have no next observation.

Windows and sequences may hold them, so they keep their priorities, and are drawn again when they come up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from replaybank.bank.ring import Ring

if TYPE_CHECKING:
    from replaybank.bank.reading.selection import Scope

_LEAST_DRAWS = 16


def _from_a_list(ring: Ring, scope: Scope, size: int) -> np.ndarray:
    numbers = scope.ids(ring) - ring.base
    numbers = numbers[~ring.index.dead_ends(numbers)]
    if not len(numbers):
        raise ValueError(
            "There is nothing to sample: every transition is the last of an episode with no final "
            "observation, and did not terminate. Add longer episodes, raise any newest, or use "
            "sample_windows."
        )
    if ring.priorities is None:
        return ring.rng.choice(numbers, size)
    shares = ring.priorities.scaled_priorities(numbers).astype(np.float64)
    return ring.rng.choice(numbers, size, p=shares / shares.sum())


def _others(ring: Ring, scope: Scope, size: int) -> np.ndarray:
    """Ever more are drawn, until it would be quicker to list all that may be."""
    found = np.zeros(0, np.int64)
    draws = max(2 * size, _LEAST_DRAWS)
    while draws < scope.size(ring):
        if ring.priorities is None:
            numbers = scope.uniform(ring, draws)
        else:
            numbers, _ = scope.by_priority(ring, draws, 0, False)
        found = np.concatenate([found, numbers[~ring.index.dead_ends(numbers)]])
        if len(found) >= size:
            return found[:size]
        draws *= 4
    return _from_a_list(ring, scope, size)


def redrawn(
    ring: Ring, scope: Scope, numbers: np.ndarray, weights: np.ndarray | None, beta: float, normalize: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """A draw with others in place of its dead ends, and its weights. Hold the ring's lock."""
    at = np.flatnonzero(ring.index.dead_ends(numbers))
    if not len(at):
        return numbers, weights
    numbers[at] = _others(ring, scope, len(at))
    if ring.priorities is None:
        return numbers, None
    if normalize == "batch":
        return numbers, ring.priorities.weights(numbers, float(beta), True)
    return numbers, scope.weights(ring, numbers, float(beta))
