"""What a sampler draws among: all that a ring holds, or the newest of that. Views narrow it further."""

from typing import Any

import numpy as np

from replaybank import _core
from replaybank._arguments import whole_number
from replaybank.bank.reading import mixed_ids
from replaybank.bank.ring import Ring
from replaybank.sampling import episodes
from replaybank.sampling.priorities import Priorities

_NO_LIMIT = np.zeros(0, np.int64)


class Scope:
    """All that the ring holds. Hold the ring's lock for every method."""

    def name(self) -> bytes:
        """The same for the same episodes."""
        return b""

    def ids(self, ring: Ring) -> np.ndarray:
        return np.arange(ring.base + ring.oldest, ring.base + ring.count)

    def size(self, ring: Ring) -> int:
        return ring.count - ring.oldest

    def members(self, ring: Ring) -> np.ndarray:
        """The numbers of its transitions, or none if that is all."""
        return _NO_LIMIT

    def has(self, ring: Ring, ids: np.ndarray) -> np.ndarray:
        return (ids >= ring.base + ring.oldest) & (ids < ring.base + ring.count)

    def refuse_empty(self, ring: Ring) -> None:
        if not (ring.count and ring.most_held):
            raise ValueError("The bank is empty, so there is nothing to sample. Add transitions first.")

    def refuse_others(self, ring: Ring, ids: np.ndarray) -> None:
        low = ring.base + ring.oldest
        high = ring.base + ring.count
        if ids.size and not low <= ids.min() <= ids.max() < high:
            absent = ids.min() if ids.min() < low else ids.max()
            held = f"It holds the ids from {low} to {high - 1}" if low < high else "It is empty"
            if absent >= mixed_ids.LOWEST:
                held += ", and this is the id of a Mixture"
            raise KeyError(f"The bank has no transition with the id {absent}. {held}.")

    def uniform(self, ring: Ring, size: int) -> np.ndarray:
        return _core.integers(ring.draws.bits, max(ring.count - ring.most_held, 0), ring.count, size)

    def by_priority(
        self, ring: Ring, size: int, beta: float, within_batch: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Transitions, and their importance weights."""
        assert ring.priorities is not None
        return ring.priorities.tree.draw(ring.draws.bits, size, beta, within_batch, ring.count, 0)

    def weights(self, ring: Ring, numbers: np.ndarray, beta: float) -> np.ndarray:
        assert ring.priorities is not None
        return ring.priorities.weights(numbers, beta)

    def oldest(self, ring: Ring) -> int:
        """No transition before this number is drawn."""
        return ring.oldest

    def episode_starts(self, ring: Ring, oldest: int) -> np.ndarray:
        """From `oldest` on, the first transition of each of its whole episodes, and perhaps of others."""
        return episodes.starts(ring, oldest)

    # Its transitions, oldest first, have consecutive positions up to `end`. `tree` has a slot for each.

    def end(self, ring: Ring) -> int:
        return ring.count

    def numbers_at(self, ring: Ring, positions: np.ndarray) -> np.ndarray:
        return positions

    def positions_of(self, ring: Ring, numbers: np.ndarray) -> np.ndarray:
        return numbers

    def tree(self, ring: Ring) -> Priorities:
        assert ring.priorities is not None
        return ring.priorities


class Newest(Scope):
    """So many of another scope's newest transitions, for one draw."""

    def __init__(self, among: Scope, newest: Any) -> None:
        self._among = among
        self._most = whole_number("newest", newest)

    def size(self, ring: Ring) -> int:
        return min(self._among.size(ring), self._most)

    def _positions(self, ring: Ring) -> tuple[int, int]:
        end = self._among.end(ring)
        return end - self.size(ring), end

    def ids(self, ring: Ring) -> np.ndarray:
        return self._among.numbers_at(ring, np.arange(*self._positions(ring))) + ring.base

    def oldest(self, ring: Ring) -> int:
        return self._among.numbers_at(ring, np.array(self._positions(ring)[:1])).item()

    def members(self, ring: Ring) -> np.ndarray:
        return self._among.members(ring)[-self._most :]

    def episode_starts(self, ring: Ring, oldest: int) -> np.ndarray:
        return self._among.episode_starts(ring, oldest)

    def refuse_empty(self, ring: Ring) -> None:
        self._among.refuse_empty(ring)

    def uniform(self, ring: Ring, size: int) -> np.ndarray:
        return self._among.numbers_at(ring, _core.integers(ring.draws.bits, *self._positions(ring), size))

    def by_priority(
        self, ring: Ring, size: int, beta: float, within_batch: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        start, end = self._positions(ring)
        tree = self._among.tree(ring).tree
        positions, weights = tree.draw(ring.draws.bits, size, beta, within_batch, end, end - start)
        return self._among.numbers_at(ring, positions), weights

    def weights(self, ring: Ring, numbers: np.ndarray, beta: float) -> np.ndarray:
        start, end = self._positions(ring)
        priorities = self._among.tree(ring)
        slots = self._among.positions_of(ring, numbers) % priorities.capacity
        return priorities.tree.weights(slots, beta, False, end, end - start)
