"""Proportional prioritized replay (Schaul et al., 2016)."""

import warnings
from collections import deque

import numpy as np

from replaybank import _core, _saved
from replaybank._core import HIGHEST_PRIORITY as HIGHEST
from replaybank._core import LOWEST_PRIORITY as LOWEST
from replaybank.storage.circular import SlotArray

_OUT_OF_RANGE = f"Priorities must lie between 0 and {HIGHEST:g}, and not be NaN. Pass absolute errors."
_PATIENCE = 1000  # batches
_REMEMBERED = 32  # updates
_MOST_REMEMBERED = 4096  # transitions in one


def checked(priorities: np.ndarray) -> np.ndarray:
    if not ((priorities >= 0) & (priorities <= HIGHEST)).all():
        raise ValueError(_OUT_OF_RANGE)
    return priorities


def rescaled(scaled_priorities: np.ndarray, alpha: float, new_alpha: float) -> np.ndarray:
    """`priority ** new_alpha` from `priority ** alpha`. Under an alpha of 0, every priority was 1."""
    if alpha in (0, new_alpha):
        return scaled_priorities
    with np.errstate(over="ignore", under="ignore"):
        powers = scaled_priorities.astype(np.float64) ** (new_alpha / alpha)
    return np.clip(powers, LOWEST**new_alpha, HIGHEST**new_alpha).astype(np.float32)


class Priorities:
    """A ring's priorities, in a `tree` in which transition `n` has the leaf `n % capacity`."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.capacity = capacity
        self.alpha = alpha
        self._patience = _PATIENCE
        self._rescalings = 0
        self._recent: deque[np.ndarray | None] = deque(maxlen=_REMEMBERED)  # the numbers in the last updates
        self.updates = 0
        self.clear()

    def clear(self) -> None:
        self.tree = _core.SumTree(self.capacity)

    @property
    def _leaves(self) -> np.ndarray:
        """`priority ** alpha`, where 0 marks an empty slot."""
        return self.tree.leaves

    def grow(self, capacity: int, count: int) -> None:
        """As `Column.grow`."""
        if capacity > self.capacity:
            tree = _core.SumTree(capacity)
            tree.leaves[:count] = self._leaves[:count]
            tree.refresh_first(count)
            vars(self).update(tree=tree, capacity=capacity)

    def scaled(self, priorities: np.ndarray) -> np.ndarray:
        """For new transitions, in order. NaN stands for the highest priority that is held by then."""
        given = ~np.isnan(priorities)
        self._patience = 0
        scaled_priorities = np.where(given, np.maximum(priorities, LOWEST) ** self.alpha, 0).astype(
            np.float32
        )
        highest = np.float32(self.tree.most or not given[:1].any())
        return np.where(
            given, scaled_priorities, np.maximum(np.maximum.accumulate(scaled_priorities), highest)
        )

    def scaled_priorities(self, numbers: np.ndarray) -> np.ndarray:
        """`priority ** alpha` of these transitions."""
        return self._leaves[numbers % self.capacity]

    def weights(self, numbers: np.ndarray, beta: float, within_batch: bool = False) -> np.ndarray:
        """Importance weights, scaled so that the largest of all the transitions', or of these, is 1."""
        return self.tree.weights(numbers % self.capacity, beta, within_batch)

    def note_batch(self) -> None:
        """Warn once if many batches are drawn and no priority is ever updated."""
        self._patience -= 1
        if self._patience == 0:
            warnings.warn(
                f"{_PATIENCE:,} batches have been drawn and no priority updated, so this replay is not "
                "prioritized. Call update_priorities, or with SB3 train with replaybank.PrioritizedDQN.",
                stacklevel=3,
            )

    def update(self, numbers: np.ndarray, priorities: np.ndarray, oldest: int) -> None:
        """Takes int64 and float64 vectors of one length. Numbers below `oldest` are skipped."""
        if not self.tree.update(numbers, priorities, oldest, self.alpha):
            raise ValueError(_OUT_OF_RANGE)
        self._patience = 0
        self._note(numbers if len(numbers) <= _MOST_REMEMBERED else None)

    def _note(self, numbers: np.ndarray | None) -> None:
        self.updates += 1
        self._recent.append(numbers)

    def updated_since(self, updates: int) -> np.ndarray | None:
        """The transitions whose priorities have changed since `updates` had this value, if that is known."""
        recent = list(self._recent)[len(self._recent) - (self.updates - updates) :]
        known = [each for each in recent if each is not None]
        return np.concatenate(known) if len(known) == self.updates - updates <= len(self._recent) else None

    def set_scaled(self, slots: np.ndarray, scaled_priorities: np.ndarray) -> None:
        self._leaves[slots] = scaled_priorities
        self.tree.refresh(slots)

    def set_alpha(self, alpha: float) -> None:
        if alpha != self.alpha:
            held = self._leaves > 0
            self._rescalings = self._rescalings + 1
            self._leaves[held] = rescaled(self._leaves[held], self.alpha, alpha)
            self.tree.refresh_first(self.capacity)
            self._note(None)
        self.alpha = alpha

    @property
    def nbytes(self) -> int:
        return self.tree.nbytes

    def slot_array(self) -> SlotArray:
        return SlotArray(self._leaves[: self.capacity], version=self._rescalings)

    def state(self, count: int) -> _saved.State:
        leaves = self._leaves[: min(count, self.capacity)]
        return {"alpha": self.alpha, "leaves": leaves}

    def restore(self, state: _saved.State, count: int) -> None:
        leaves = _saved.array(state, "leaves", np.float32, min(count, self.capacity))
        _saved.expect(((leaves > 0) & (leaves <= 2 * HIGHEST)).all(), "a priority is out of range")
        self._leaves[: len(leaves)] = leaves
        self.tree.refresh_first(len(leaves))

    def follow(self, state: _saved.State, count: int, slots: np.ndarray | None) -> None:
        """Restore a later state, whose leaves differ at most in these slots. None stands for all."""
        self.alpha = _saved.field(state, "alpha", float)
        if slots is None:
            self.restore(state, count)
            self._note(None)
            return
        leaves = _saved.array(state, "leaves", np.float32, min(count, self.capacity))
        slots = slots[leaves[slots] != self._leaves[slots]]
        scaled_priorities = leaves[slots]
        _saved.expect(
            ((scaled_priorities > 0) & (scaled_priorities <= 2 * HIGHEST)).all(), "a priority is out of range"
        )
        self.set_scaled(slots, scaled_priorities)
        numbers = count - 1 - (count - 1 - slots) % self.capacity
        self._note(numbers if len(numbers) <= _MOST_REMEMBERED else None)
