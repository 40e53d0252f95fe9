"""Proportional prioritized replay (Schaul et al., 2016)."""

import warnings

import numpy as np

from replaybank import _saved
from replaybank.codec.machine import inline, kernel, prefetch

_FAN = 16  # a node's children fill one cache line of leaves, and a million leaves are five levels deep
_SUM, _LEAST = 0, 1
# Priorities are held within these bounds, so that a zero can still be drawn and float32 holds every leaf.
LOWEST, HIGHEST = 1e-12, 1e30
_PATIENCE = 1000  # batches
_NEVER_ISSUED, _NOT_A_PRIORITY = -1.0, -2.0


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
def _update(
    leaves: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
    serials: np.ndarray,
    priorities: np.ndarray,
    window: tuple[int, int, int],
    alpha: float,
) -> float:
    """Gives the highest leaf written, or, having changed nothing, a negative code."""
    oldest, issued, capacity = window
    for i in range(len(serials)):
        if not 0 <= serials[i] < issued:
            return _NEVER_ISSUED
        if not 0 <= priorities[i] <= HIGHEST:
            return _NOT_A_PRIORITY
    highest = 0.0
    for i in range(len(serials)):
        if serials[i] >= oldest:
            leaf = serials[i] % capacity
            leaves[leaf] = max(priorities[i], LOWEST) ** alpha
            highest = max(highest, leaves[leaf])
    span = 1
    for level in range(len(levels)):
        span, done = span * _FAN, -1
        for serial in serials:
            node = serial % capacity // span
            if node != done:  # a batch is drawn in order, so near the root most of it shares a node
                _refresh(leaves, nodes, levels, level, node)
                done = node
    return highest


@kernel
def _draw(
    leaves: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
    left: np.ndarray,
    beta: float,
    ring: tuple[int, int, int],
    found: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`left` comes in as uniform noise. `found` is filled with rows, environments and serials."""
    total, least, at = nodes[levels[-1], _SUM], nodes[levels[-1], _LEAST], found[2]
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
    newest, capacity, n_envs = ring
    for i in range(len(left)):
        found[0, i], found[1, i] = divmod(at[i], n_envs)
        weights[i, 0] = (least / leaves[at[i]]) ** beta
        found[2, i] = newest - (newest - at[i]) % capacity


class Priorities:
    """A sum tree over a ring of transitions.

    Callers name transitions by serial number, not by slot, so that an update which arrives after its
    transition was overwritten is recognised. The transition with serial `s` lies in slot `s % capacity`.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self.capacity, self.alpha = capacity, alpha
        self._issued = 0
        self._patience = _PATIENCE
        self.clear()

    def clear(self) -> None:
        sizes = [-(-self.capacity // _FAN)]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _FAN))
        offsets = np.cumsum([0] + [-(-size // _FAN) * _FAN for size in sizes])
        self._leaves = np.zeros(sizes[0] * _FAN, np.float32)  # priority ** alpha; 0 marks an empty slot
        self._tree = self._leaves, np.zeros((offsets[-1], 2)), offsets[:-1]
        self._highest = 1.0
        self._first = self._issued = -(-self._issued // self.capacity) * self.capacity

    def add(self, count: int) -> None:
        """New transitions get the highest priority yet seen. They must not straddle the ring's end."""
        slot = self._issued % self.capacity
        self._leaves[slot : slot + count] = self._highest
        _refresh_range(*self._tree, slot, slot + count - 1)
        self._issued += count

    def draw(self, batch_size: int, beta: float, n_envs: int = 1) -> tuple[np.ndarray, ...]:
        """Rows, environments, serials and importance weights: one from each of `batch_size` equal strata."""
        self._patience -= 1
        if self._patience == 0:
            warnings.warn(
                f"{_PATIENCE:,} batches have been drawn and no priority updated, so this replay is not "
                "prioritized. Train with replaybank.PrioritizedDQN or its kin, or call update_priorities.",
                stacklevel=3,
            )
        found, weights = np.empty((3, batch_size), np.int64), np.empty((batch_size, 1), np.float32)
        ring = self._issued - 1, self.capacity, n_envs
        _draw(*self._tree, np.random.random(batch_size), float(beta), ring, found, weights)
        return found[0], found[1], found[2], weights

    def update(self, serials: np.ndarray, priorities: np.ndarray) -> None:
        serials, priorities = serials.ravel(), priorities.astype(np.float64, copy=False).ravel()
        if len(serials) != len(priorities) or (len(serials) and serials.dtype.kind not in "iu"):
            raise ValueError(
                f"update_priorities needs one priority for each integer index, but got {len(serials)} "
                f"indices of dtype {serials.dtype} and {len(priorities)} priorities."
            )
        window = max(self._issued - self.capacity, self._first), self._issued, self.capacity
        highest = _update(*self._tree, serials.astype(np.int64, copy=False), priorities, window, self.alpha)
        if highest == _NEVER_ISSUED:
            raise ValueError(
                "An index names no transition of this buffer. Pass the `indices` of a sampled batch."
            )
        if highest == _NOT_A_PRIORITY:
            raise ValueError(
                f"Priorities must lie between 0 and {HIGHEST:g}, and not be NaN. Pass absolute errors."
            )
        self._highest, self._patience = max(self._highest, highest), 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._tree)

    def state(self) -> _saved.State:
        leaves = self._leaves[: min(self._issued - self._first, self.capacity)]
        return {"laps_cleared": self._first // self.capacity, "highest": self._highest, "leaves": leaves}

    def restore(self, state: _saved.State, count: int) -> None:
        leaves = _saved.array(state, "leaves", np.float32, min(count, self.capacity))
        self._highest = _saved.field(state, "highest", float)
        valid = 1 <= self._highest <= 2 * HIGHEST and ((leaves > 0) & (leaves <= self._highest)).all()
        _saved.expect(valid, "a priority is out of range")
        self._first = _saved.integer(state, "laps_cleared", 0, 1 << 30) * self.capacity
        self._issued = self._first + count
        self._leaves[: len(leaves)] = leaves
        _refresh_range(*self._tree, 0, max(len(leaves) - 1, 0))
