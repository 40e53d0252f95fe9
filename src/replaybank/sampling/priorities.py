"""Proportional prioritized replay (Schaul et al., 2016)."""

import warnings
from collections import deque

import numpy as np

from replaybank import _saved
from replaybank.codec.machine import inline, kernel, prefetch
from replaybank.storage import circular
from replaybank.storage.circular import SlotArray

_FAN = 16  # a node's children fill one cache line of leaves, and a million leaves are five levels deep
_SUM, _LEAST, _MOST = range(3)  # what a node knows of the leaves under it
_SPARE_BITS = float(1 << 24)  # a draw of noise, times this, still has a uniform fraction
# Priorities are held within these bounds, so that a zero can still be drawn and float32 holds every leaf.
LOWEST, HIGHEST = 1e-12, 1e30
_OUT_OF_RANGE = f"Priorities must lie between 0 and {HIGHEST:g}, and not be NaN. Pass absolute errors."
_PATIENCE = 1000  # batches
_REMEMBERED, _MOST_REMEMBERED = 32, 4096  # updates, and the transitions in one


@inline
def _refresh(leaves: np.ndarray, nodes: np.ndarray, levels: np.ndarray, level: int, node: int) -> None:
    """Work a node out from its children. Adding differences instead would let rounding errors pile up."""
    total, least, most = 0.0, np.inf, 0.0
    for child in range(node * _FAN, (node + 1) * _FAN):
        if level:
            at = levels[level - 1] + child
            mass, low, high = nodes[at, _SUM], nodes[at, _LEAST], nodes[at, _MOST]
        else:
            mass = low = high = np.float64(leaves[child])
        total += mass
        least = min(least, low if mass else np.inf)
        most = max(most, high)
    at = levels[level] + node
    nodes[at, _SUM], nodes[at, _LEAST], nodes[at, _MOST] = total, least, most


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
        span *= _FAN
        width = (capacity + span - 1) // span
        if width <= len(numbers):  # near the root, there are fewer nodes than transitions
            for node in range(width):
                _refresh(leaves, nodes, levels, level, node)
        else:
            for number in numbers:
                _refresh(leaves, nodes, levels, level, number % capacity // span)


@kernel
def _add_highest(
    leaves: np.ndarray, nodes: np.ndarray, levels: np.ndarray, slot: int, count: int, capacity: int
) -> None:
    highest = nodes[levels[-1], _MOST] or 1.0
    while count:
        size = min(count, capacity - slot)
        for leaf in range(slot, slot + size):
            leaves[leaf] = highest
        _refresh_range(leaves, nodes, levels, slot, slot + size - 1)
        slot, count = 0, count - size


@kernel
def _update(
    leaves: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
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
            leaves[numbers[i] % capacity] = max(priorities[i], LOWEST) ** alpha
    _refresh_slots(leaves, nodes, levels, numbers, capacity)
    return True


@kernel
def _draw(
    leaves: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
    left: np.ndarray,
    beta: float,
    within_batch: bool,
    window: tuple[int, int],
    at: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`left` comes in as uniform noise. `at` is filled with the numbers of the transitions drawn."""
    total, least = nodes[levels[-1], _SUM], nodes[levels[-1], _LEAST]
    # Each row gets a stratum at random (Fisher and Yates), from bits of its noise too low to choose a leaf.
    for i in range(len(left)):
        other = int(left[i] * _SPARE_BITS % 1 * (i + 1))
        point = (i + left[i]) / len(left) * total
        left[i], at[i] = left[other], 0
        left[other] = point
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
    if within_batch:
        least = np.inf
        for leaf in at:
            least = min(least, leaves[leaf])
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


def _empty_tree(capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leaves, the nodes, and where each level of those begins."""
    sizes = [-(-capacity // _FAN)]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // _FAN))
    offsets = np.cumsum([0] + [-(-size // _FAN) * _FAN for size in sizes])
    return np.zeros(sizes[0] * _FAN, np.float32), np.zeros((offsets[-1], 3)), offsets[:-1]


class Priorities:
    """A sum tree over a ring, in which transition `n` has the leaf `n % capacity`."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.capacity, self.alpha = capacity, alpha
        self._patience, self._rescalings = _PATIENCE, 0
        self._recent: deque[np.ndarray | None] = deque(maxlen=_REMEMBERED)  # the numbers in the last updates
        self.updates = 0
        self.clear()

    def clear(self) -> None:
        self._tree = _empty_tree(self.capacity)
        self._leaves = self._tree[0]  # priority ** alpha; 0 marks an empty slot

    def grow(self, capacity: int, count: int) -> None:
        """As `Column.grow`."""
        if capacity > self.capacity:
            tree = _empty_tree(capacity)
            tree[0][:count] = self._leaves[:count]
            _refresh_range(*tree, 0, max(count - 1, 0))
            vars(self).update(_tree=tree, _leaves=tree[0], capacity=capacity)

    def masses_for(self, priorities: np.ndarray) -> np.ndarray:
        """For new transitions, in order. NaN stands for the highest priority that is held by then."""
        given, self._patience = ~np.isnan(priorities), 0
        masses = np.where(given, np.maximum(priorities, LOWEST) ** self.alpha, 0).astype(np.float32)
        _, nodes, levels = self._tree
        highest = np.float32(nodes[levels[-1], _MOST] or not given[:1].any())
        return np.where(given, masses, np.maximum(np.maximum.accumulate(masses), highest))

    def add(self, first: int, count: int, masses: np.ndarray | None = None) -> None:
        """New transitions get the highest priority held, or 1, unless they bring their own `masses`."""
        slot = first % self.capacity
        if masses is None:
            _add_highest(*self._tree, slot, count, self.capacity)
            return
        circular.write(self._leaves[: self.capacity], first, masses)
        _refresh_range(*self._tree, slot, min(slot + count, self.capacity) - 1)
        if slot + count > self.capacity:
            _refresh_range(*self._tree, 0, slot + count - self.capacity - 1)

    def masses(self, numbers: np.ndarray) -> np.ndarray:
        """`priority ** alpha` of these transitions."""
        return self._leaves[numbers % self.capacity]

    def weights(self, numbers: np.ndarray, beta: float, within_batch: bool = False) -> np.ndarray:
        """Importance weights, scaled so that the largest of all the transitions', or of these, is 1."""
        (_, nodes, levels), masses = self._tree, self.masses(numbers).astype(np.float64)
        least = masses.min(initial=np.inf) if within_batch else nodes[levels[-1], _LEAST]
        return ((least / masses) ** beta).astype(np.float32)

    def draw(
        self, noise: np.ndarray, beta: float, count: int, within_batch: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Transitions and their importance weights: one from each of as many equal strata as `noise` has
        values, in random order.

        `noise` is uniform from 0 to 1, and is used up. `count` is the number of transitions ever added.
        """
        numbers, weights = np.empty(len(noise), np.int64), np.empty(len(noise), np.float32)
        _draw(*self._tree, noise, float(beta), within_batch, (count - 1, self.capacity), numbers, weights)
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
        if not _update(*self._tree, numbers, priorities, (oldest, self.capacity), self.alpha):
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
        return {"alpha": self.alpha, "leaves": leaves}

    def restore(self, state: _saved.State, count: int) -> None:
        leaves = _saved.array(state, "leaves", np.float32, min(count, self.capacity))
        _saved.expect(((leaves > 0) & (leaves <= 2 * HIGHEST)).all(), "a priority is out of range")
        self._leaves[: len(leaves)] = leaves
        _refresh_range(*self._tree, 0, max(len(leaves) - 1, 0))

    def follow(self, state: _saved.State, count: int, slots: np.ndarray | None) -> None:
        """Restore a later state, whose leaves differ at most in these slots. None stands for all."""
        self.alpha = _saved.field(state, "alpha", float)
        if slots is None:
            self.restore(state, count)
            self._note(None)
            return
        leaves = _saved.array(state, "leaves", np.float32, min(count, self.capacity))
        slots = slots[leaves[slots] != self._leaves[slots]]
        masses = leaves[slots]
        _saved.expect(((masses > 0) & (masses <= 2 * HIGHEST)).all(), "a priority is out of range")
        self.set_masses(slots, masses)
        numbers = count - 1 - (count - 1 - slots) % self.capacity
        self._note(numbers if len(numbers) <= _MOST_REMEMBERED else None)
