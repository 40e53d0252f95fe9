"""Proportional prioritized replay (Schaul et al., 2016)."""

import warnings
from collections import deque

import numpy as np

from replaybank import _core, _saved
from replaybank._arguments import fraction
from replaybank._core import HIGHEST_PRIORITY as HIGHEST
from replaybank._core import set_together
from replaybank.storage.circular import SlotArray

_OUT_OF_RANGE = f"Priorities must lie between 0 and {HIGHEST:g}, and not be NaN. Pass absolute errors."
_PATIENCE = 1000  # batches
_REMEMBERED = 32  # updates
_MOST_REMEMBERED = 4096  # transitions in one


def checked(priorities: np.ndarray) -> np.ndarray:
    if not ((priorities >= 0) & (priorities <= HIGHEST)).all():
        raise ValueError(_OUT_OF_RANGE)
    return priorities


def _tree_of(priorities: np.ndarray, capacity: int, alpha: float) -> _core.SumTree:
    tree = _core.SumTree(capacity, alpha)
    if priorities.dtype != tree.given.dtype:
        tree.make_room(priorities)
    tree.given[: len(priorities)] = priorities
    tree.rescale(len(priorities), alpha)
    return tree


def _expect_in_range(priorities: np.ndarray) -> None:
    in_range = priorities.min(initial=0) >= 0 and float(priorities.max(initial=0)) <= HIGHEST
    _saved.expect(in_range, "a priority is out of range")


class Priorities:
    """A ring's priorities, in a `tree` in which transition `n` has the slot `n % capacity`.

    It keeps each as it was given. Its leaf is `priority ** alpha`, or 0 for an empty slot.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self.capacity = capacity
        self._patience = _PATIENCE
        self._recent: deque[np.ndarray | None] = deque(maxlen=_REMEMBERED)  # the numbers in the last updates
        self.updates = 0
        self.tree = _core.SumTree(capacity, alpha)

    @property
    def alpha(self) -> float:
        return self.tree.alpha

    def clear(self) -> None:
        self.tree = _core.SumTree(self.capacity, self.alpha)

    def grow(self, capacity: int, count: int) -> None:
        """As `Column.grow`."""
        if capacity > self.capacity:
            set_together(
                self, tree=_tree_of(self.tree.given[:count], capacity, self.alpha), capacity=capacity
            )

    def make_room(self, priorities: np.ndarray, are_new: bool) -> None:
        """These are about to be added. They `are_new` unless they are another ring's."""
        self.tree.make_room(priorities)
        if are_new:
            self._patience = 0

    def given(self, numbers: np.ndarray) -> np.ndarray:
        """The priorities of these transitions, in float64."""
        return self.tree.given[numbers % self.capacity].astype(np.float64)

    def scaled_priorities(self, numbers: np.ndarray) -> np.ndarray:
        """`priority ** alpha` of these transitions."""
        return self.tree.leaves[numbers % self.capacity]

    def weights(self, numbers: np.ndarray, beta: float, within_batch: bool = False) -> np.ndarray:
        """Importance weights, scaled so that the largest of all the transitions', or of these, is 1."""
        return self.tree.weights(numbers % self.capacity, beta, within_batch, 0, 0)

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
        if not self.tree.update(numbers, priorities, oldest):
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
        """For a tree that is only drawn from."""
        self.tree.leaves[slots] = scaled_priorities
        self.tree.refresh(slots)

    def set_alpha(self, alpha: float) -> None:
        if alpha != self.alpha:
            self.tree.rescale(int(np.count_nonzero(self.tree.leaves)), alpha)
            self._note(None)

    @property
    def nbytes(self) -> int:
        return self.tree.nbytes

    def slot_array(self) -> SlotArray:
        return SlotArray(self.tree.given[: self.capacity])

    def state(self, count: int) -> _saved.State:
        return {"alpha": self.alpha, "given": self.tree.given[: min(count, self.capacity)]}

    def _checked_state(self, state: _saved.State, count: int) -> tuple[np.ndarray, float]:
        dtype = np.float32 if _saved.field(state, "given", np.ndarray).itemsize == 4 else np.float64
        given = _saved.array(state, "given", dtype, min(count, self.capacity), written=False)
        return given, fraction("alpha", _saved.field(state, "alpha", float))

    def restore(self, state: _saved.State, count: int) -> None:
        given, alpha = self._checked_state(state, count)
        _expect_in_range(given)
        self.tree = _tree_of(given, self.capacity, alpha)

    def follow(self, state: _saved.State, count: int, slots: np.ndarray | None) -> None:
        """Restore a later state, whose priorities differ at most in these slots. None stands for all."""
        given, alpha = self._checked_state(state, count)
        if slots is None or alpha != self.alpha:
            self.restore(state, count)
            self._note(None)
            return
        slots = slots[(given[slots] != self.tree.given[slots]) | (self.tree.leaves[slots] == 0)]
        _expect_in_range(given[slots])
        self.tree.update(slots, given[slots].astype(np.float64), 0)
        numbers = count - 1 - (count - 1 - slots) % self.capacity
        self._note(numbers if len(numbers) <= _MOST_REMEMBERED else None)
