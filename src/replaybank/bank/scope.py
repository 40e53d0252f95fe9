"""The transitions that a view's samplers may draw. Pickles of views name `Scope` and `Lens` here too."""

from typing import Any

import numpy as np

from replaybank import _core
from replaybank.bank.reading.origin import Origin
from replaybank.bank.reading.selection import Lens, Scope
from replaybank.bank.ring import Ring
from replaybank.sampling import episodes
from replaybank.sampling.priorities import Priorities

_NO_LIMIT = np.zeros(0, np.int64)


class Subset(Scope):
    """What the ring still holds of some episodes, which were whole."""

    _origin: Origin | None = None

    def __init__(self, ring: Ring, first_ids: np.ndarray, lengths: np.ndarray) -> None:
        """The episodes are held, and in the order of their ids."""
        self.first_ids = first_ids
        self.lengths = lengths
        numbers = episodes.transitions(ring, first_ids - ring.base, lengths)
        if ring.schema.n_envs > 1 or len(ring.index.links):  # then episodes lie among one another
            is_member = np.zeros(ring.count - ring.oldest, bool)
            is_member[numbers - ring.oldest] = True
            numbers = np.flatnonzero(is_member) + ring.oldest
        self._hold(ring, numbers)

    def _hold(self, ring: Ring, numbers: np.ndarray) -> None:
        self._ids = numbers + ring.base if ring.base else numbers
        self._origin = Origin.of(ring, self._ids.item(-1))
        self._forget_tree()

    def _forget_tree(self) -> None:
        # A sum tree with a leaf for each of `_ids`; the tree that it follows, that one's `updates`, and
        # `_start`.
        self._tree: tuple[Priorities, Priorities, int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tree": None}

    def name(self) -> bytes:
        return self.first_ids.tobytes()

    def held_episodes(self, ring: Ring) -> tuple[np.ndarray, np.ndarray]:
        """The first id and the length of each one that is still whole."""
        self._check_origin(ring)
        start = self.first_ids.searchsorted(ring.base + ring.oldest)
        return self.first_ids[start:], self.lengths[start:]

    def _check_origin(self, ring: Ring) -> None:
        if self._origin is not None:
            self._origin.check(ring)

    def _start(self, ring: Ring) -> int:
        self._check_origin(ring)
        oldest = ring.base + ring.oldest
        return 0 if self._ids.item(0) >= oldest else int(self._ids.searchsorted(oldest))

    def ids(self, ring: Ring) -> np.ndarray:
        return self._ids[self._start(ring) :].copy()

    def size(self, ring: Ring) -> int:
        return len(self._ids) - self._start(ring)

    def members(self, ring: Ring) -> np.ndarray:
        held = self._ids[self._start(ring) :]
        return held - ring.base if ring.base else held

    def _positions(self, ids: np.ndarray) -> np.ndarray:
        return np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)

    def has(self, ring: Ring, ids: np.ndarray) -> np.ndarray:
        self._check_origin(ring)
        return super().has(ring, ids) & (self._ids[self._positions(ids)] == ids)

    def refuse_empty(self, ring: Ring) -> None:
        if self._ids.item(-1) < ring.base + ring.oldest:
            raise ValueError("The view is empty: its bank has dropped all its transitions. Make a new one.")

    def refuse_others(self, ring: Ring, ids: np.ndarray) -> None:
        self._check_origin(ring)
        super().refuse_others(ring, ids)
        if len(outside := ids[~self.has(ring, ids)]):
            raise KeyError(
                f"The transition with the id {outside[0]} is outside the view. Get it from the bank."
            )

    def uniform(self, ring: Ring, size: int) -> np.ndarray:
        return self.numbers_at(ring, _core.integers(ring.draws.bits, self._start(ring), len(self._ids), size))

    def episode_starts(self, ring: Ring, oldest: int) -> np.ndarray:
        first_ids, _ = self.held_episodes(ring)
        return first_ids[first_ids.searchsorted(ring.base + oldest) :] - ring.base

    def end(self, ring: Ring) -> int:
        return len(self._ids)

    def numbers_at(self, ring: Ring, positions: np.ndarray) -> np.ndarray:
        ids = self._ids.take(positions)
        return ids - ring.base if ring.base else ids

    def positions_of(self, ring: Ring, numbers: np.ndarray) -> np.ndarray:
        return self._positions(numbers + ring.base)

    def tree(self, ring: Ring) -> Priorities:
        source = ring.priorities
        start = self._start(ring)
        changed = None
        assert source is not None
        if self._tree is not None and self._tree[1] is source:
            tree, _, updates, dropped = self._tree
            if (updates, dropped) == (source.updates, start):
                return tree
            changed = _NO_LIMIT if updates == source.updates else source.updated_since(updates)
        self._forget_tree()
        if changed is None:
            tree = Priorities(len(self._ids), source.alpha)
            positions = np.arange(start, len(self._ids))
        else:
            positions = np.concatenate([np.arange(dropped, start), self._positions(changed + ring.base)])
        tree.set_scaled(
            positions, source.scaled_priorities(self._ids[positions] - ring.base) * (positions >= start)
        )
        self._tree = tree, source, source.updates, start
        return tree

    def by_priority(
        self, ring: Ring, size: int, beta: float, within_batch: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        tree = self.tree(ring).tree
        positions, weights = tree.draw(ring.draws.bits, size, beta, within_batch, len(self._ids), 0)
        return self.numbers_at(ring, positions), weights

    def weights(self, ring: Ring, numbers: np.ndarray, beta: float) -> np.ndarray:
        return self.tree(ring).weights(self.positions_of(ring, numbers), beta)


class Picked(Subset):
    """What the ring still holds of some transitions. Its episodes are the whole ones among those."""

    def __init__(self, ring: Ring, numbers: np.ndarray) -> None:
        """They are held, and rise."""
        self._hold(ring, numbers)
        spans = episodes.spans(ring)
        whole = spans.began & spans.ended & (self._counts(ring, spans) == spans.lengths)
        self.first_ids = spans.firsts[whole] + ring.base
        self.lengths = spans.lengths[whole]

    def _counts(self, ring: Ring, spans: episodes.Spans) -> np.ndarray:
        """Its transitions in each of them."""
        played = episodes.transitions(ring, spans.firsts, spans.lengths)
        so_far = self.has(ring, played + ring.base).cumsum()
        return np.diff(so_far[spans.lengths.cumsum() - 1], prepend=0)

    def touched_episodes(self, ring: Ring) -> tuple[np.ndarray, np.ndarray]:
        """The first id and the length of each whole episode that has any of its transitions."""
        spans = episodes.spans(ring)
        touched = spans.began & spans.ended & (self._counts(ring, spans) > 0)
        return spans.firsts[touched] + ring.base, spans.lengths[touched]

    def within(self, ring: Ring, first_ids: np.ndarray, lengths: np.ndarray) -> "Picked":
        """Those of its transitions that lie in these episodes."""
        numbers = episodes.transitions(ring, first_ids - ring.base, lengths)
        return Picked(ring, np.sort(numbers[self.has(ring, numbers + ring.base)]))

    def name(self) -> bytes:
        return b"ids" + self._ids.tobytes()


PLAIN = Lens()
