"""Proportional prioritized replay (Schaul et al., 2016)."""

import warnings
from collections import deque

import numpy as np

from replaybank import _saved
from replaybank.codec.machine import inline, kernel, prefetch
from replaybank.storage.circular import SlotArray

_FAN = 16  # a node's children fill one cache line of leaves, and a million leaves are five levels deep
_SUM, _LEAST = 0, 1
# Priorities are held within these bounds, so that a zero can still be drawn and float32 holds every leaf.
LOWEST, HIGHEST = 1e-12, 1e30
_OUT_OF_RANGE = f"Priorities must lie between 0 and {HIGHEST:g}, and not be NaN. Pass absolute errors."
_PATIENCE = 1000  # batches
_REMEMBERED, _MOST_REMEMBERED = 32, 4096  # updates, and the transitions in one


@inline
def _refresh(leaves: np.ndarray, nodes: np.ndarray, levels: np.ndarray, level: int, node: int) -> None:
    """Work a node out from its children. Adding differences instead would let rounding errors pile up."""
    total, least = 0.0, np.inf
    for child in range(node * _FAN, (node + 1) * _FAN):
        if level:
            mass, low = nodes[levels[level - 1] + child, _SUM], nodes[levels[level - 1] + child, _LEAST]
        else:
            mass = low = np.float64(leaves[child])
        total += mass
        least = min(least, low if mass else np.inf)
    nodes[levels[level] + node, _SUM], nodes[levels[level] + node, _LEAST] = total, least


@kernel
def _refresh_range(leaves: np.ndarray, nodes: np.ndarray, levels: np.ndarray, first: int, last: int) -> None:
    for level in range(len(levels)):
        first, last = first // _FAN, last // _FAN
        for node in range(first, last + 1):
            _refresh(leaves, nodes, levels, level, node)


@kernel
def _refresh_slots(
    leaves: np.ndarray, nodes: np.ndarray, levels: np.ndarray, numbers: np.ndarray, capacity: int
) -> None:
    span = 1
    for level in range(len(levels)):
        span, done = span * _FAN, -1
        for number in numbers:
            node = number % capacity // span
            if node != done:  # a batch is drawn in order, so near the root most of it shares a node
                _refresh(leaves, nodes, levels, level, node)
                done = node


@kernel
def _update(
    leaves: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
    highest: np.ndarray,
    numbers: np.ndarray,
    priorities: np.ndarray,
    window: tuple[int, int],
    alpha: float,
) -> bool:
    """False, with nothing changed, if a priority is out of range."""
    oldest, capacity = window
    for i in range(len(numbers)):
        if not 0 <= priorities[i] <= HIGHEST:
            return False
    for i in range(len(numbers)):
        if numbers[i] >= oldest:
            leaf = numbers[i] % capacity
            leaves[leaf] = max(priorities[i], LOWEST) ** alpha
            highest[0] = max(highest[0], leaves[leaf])
    _refresh_slots(leaves, nodes, levels, numbers, capacity)
    return True


@kernel
def _draw(
    leaves: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
    left: np.ndarray,
    beta: float,
    window: tuple[int, int],
    at: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`left` comes in as uniform noise. `at` is filled with the numbers of the transitions drawn."""
    total, least = nodes[levels[-1], _SUM], nodes[levels[-1], _LEAST]
    for i in range(len(left)):
        left[i], at[i] = (i + left[i]) / len(left) * total, 0
    for level in range(len(levels) - 1, -1, -1):  # level by level, so that the batch's cache misses overlap
        for i in range(len(left)):
            first, rest = at[i] * _FAN, left[i]
            for child in range(first, first + _FAN):
                mass = nodes[levels[level - 1] + child, _SUM] if level else leaves[child]
                if mass > 0:  # so that even if rounding carries `rest` past the end, no empty child is taken
                    at[i] = child
                    if rest < mass:
                        break
                    rest -= mass
            left[i] = rest
            if level == 1:
                prefetch(leaves.ctypes.data + 4 * _FAN * at[i])
    newest, capacity = window
    for i in range(len(left)):
        weights[i] = (least / leaves[at[i]]) ** beta
        at[i] = newest - (newest - at[i]) % capacity


def checked(priorities: np.ndarray) -> np.ndarray:
    if not ((priorities >= 0) & (priorities <= HIGHEST)).all():
        raise ValueError(_OUT_OF_RANGE)
    return priorities


def rescaled(masses: np.ndarray, alpha: float, new_alpha: float) -> np.ndarray:
    """`priority ** new_alpha` from `priority ** alpha`. Under an alpha of 0, every priority was 1."""
    if alpha in (0, new_alpha):
        return masses
    with np.errstate(over="ignore", under="ignore"):
        powers = masses.astype(np.float64) ** (new_alpha / alpha)
    return np.clip(powers, LOWEST**new_alpha, HIGHEST**new_alpha).astype(np.float32)


class Priorities:
    """A sum tree over a ring, in which transition `n` has the leaf `n % capacity`."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.capacity, self.alpha = capacity, alpha
        self._patience, self._rescalings = _PATIENCE, 0
        self._recent: deque[np.ndarray | None] = deque(maxlen=_REMEMBERED)  # the numbers in the last updates
        self.updates = 0
        self.clear()

    def clear(self) -> None:
        sizes = [-(-self.capacity // _FAN)]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _FAN))
        offsets = np.cumsum([0] + [-(-size // _FAN) * _FAN for size in sizes])
        self._leaves = np.zeros(sizes[0] * _FAN, np.float32)  # priority ** alpha; 0 marks an empty slot
        self._tree = self._leaves, np.zeros((offsets[-1], 2)), offsets[:-1]
        self._highest = np.ones(1)

    def masses_for(self, priorities: np.ndarray) -> np.ndarray:
        """For new transitions, in order. NaN stands for the highest priority before it."""
        given, self._patience = ~np.isnan(priorities), 0
        masses = np.where(given, np.maximum(priorities, LOWEST) ** self.alpha, 0).astype(np.float32)
        return np.where(
            given, masses, np.maximum(np.maximum.accumulate(masses), np.float32(self._highest[0]))
        )

    def add(self, first: int, count: int, masses: np.ndarray | None = None) -> None:
        """New transitions get the highest priority yet seen, unless they bring their own `masses`."""
        if masses is not None:
            self._highest[0] = max(self._highest[0], masses.max())
        slot, done = first % self.capacity, 0
        while done < count:
            size = min(count - done, self.capacity - slot)
            self._leaves[slot : slot + size] = (
                self._highest[0] if masses is None else masses[done : done + size]
            )
            _refresh_range(*self._tree, slot, slot + size - 1)
            slot, done = 0, done + size

    def masses(self, numbers: np.ndarray) -> np.ndarray:
        """`priority ** alpha` of these transitions."""
        return self._leaves[numbers % self.capacity]

    def weights(self, numbers: np.ndarray, beta: float, within_batch: bool = False) -> np.ndarray:
        """Importance weights, scaled so that the largest of all the transitions', or of these, is 1."""
        (_, nodes, levels), masses = self._tree, self.masses(numbers).astype(np.float64)
        least = masses.min(initial=np.inf) if within_batch else nodes[levels[-1], _LEAST]
        return ((least / masses) ** beta).astype(np.float32)

    def draw(self, noise: np.ndarray, beta: float, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Transitions and their importance weights: one from each of as many equal strata as `noise` has
        values.

        `noise` is uniform from 0 to 1, and is used up. `count` is the number of transitions ever added.
        """
        numbers, weights = np.empty(len(noise), np.int64), np.empty(len(noise), np.float32)
        _draw(*self._tree, noise, float(beta), (count - 1, self.capacity), numbers, weights)
        return numbers, weights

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
        if not _update(*self._tree, self._highest, numbers, priorities, (oldest, self.capacity), self.alpha):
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

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        self._leaves[slots] = masses
        if _FAN * len(slots) > self.capacity:
            _refresh_range(*self._tree, 0, self.capacity - 1)
        else:
            _refresh_slots(*self._tree, slots, self.capacity)

    def set_alpha(self, alpha: float) -> None:
        if alpha != self.alpha:
            held, self._rescalings = self._leaves > 0, self._rescalings + 1
            self._leaves[held] = rescaled(self._leaves[held], self.alpha, alpha)
            self._highest[0] = max(rescaled(self._highest, self.alpha, alpha)[0], self._leaves.max())
            _refresh_range(*self._tree, 0, self.capacity - 1)
            self._note(None)
        self.alpha = alpha

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._tree)

    def slot_array(self) -> SlotArray:
        return SlotArray(self._leaves[: self.capacity], version=self._rescalings)

    def state(self, count: int) -> _saved.State:
        leaves = self._leaves[: min(count, self.capacity)]
        return {"alpha": self.alpha, "highest": float(self._highest[0]), "leaves": leaves}

    def restore(self, state: _saved.State, count: int) -> None:
        leaves = _saved.array(state, "leaves", np.float32, min(count, self.capacity))
        self._highest[0] = highest = _saved.field(state, "highest", float)
        valid = 1 <= highest <= 2 * HIGHEST and ((leaves > 0) & (leaves <= highest)).all()
        _saved.expect(valid, "a priority is out of range")
        self._leaves[: len(leaves)] = leaves
        _refresh_range(*self._tree, 0, max(len(leaves) - 1, 0))
