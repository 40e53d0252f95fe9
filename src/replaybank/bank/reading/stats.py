"""The statistics of each array, in one pass that holds a few hundredths of the values at a time."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from replaybank.bank.batches import Stats
from replaybank.bank.reading.selection import Lens, actions_and_fields
from replaybank.bank.ring import Ring
from replaybank.schema.tree import Leaf
from replaybank.storage.base import Store
from replaybank.storage.columns import Column

_TAIL = 0.01
_LEAST_ROWS = 256  # in a block
_LEAST_SIDE = 16  # of an image that is not of bytes
Read = Callable[[np.ndarray], np.ndarray]  # gives the values of some transitions


def _is_image(leaf: Leaf) -> bool:
    if leaf.range is not None or len(leaf.shape) < 2:
        return False
    return leaf.dtype == np.uint8 or sorted(leaf.shape)[-2] >= _LEAST_SIDE


class _LowQuantile:
    """`np.quantile(rows, _TAIL, axis=1)` for rows of `count` values, which come in blocks."""

    def __init__(self, width: int, count: int) -> None:
        below, self._share = divmod(_TAIL * (count - 1), 1)
        self.kept = min(int(below) + 2, count)
        self._lowest = np.empty((width, 0))

    def add(self, block: np.ndarray) -> None:
        """The first block has at least `kept` values in each row."""
        joined = np.concatenate([self._lowest, block], axis=1)
        joined.partition(self.kept - 1)
        self._lowest = joined[:, : self.kept]

    def result(self) -> np.ndarray:
        above = self._lowest[:, -1]
        below = self._lowest[:, : max(self.kept - 1, 1)].max(axis=1)
        is_exact = (below == above) | np.isinf(below) | (self._share == 0)
        return np.where(is_exact, below, below + self._share * (above - below))


def _measure(read: Read, numbers: np.ndarray, shape: tuple[int, ...]) -> Stats:
    width = prod(shape)
    low = _LowQuantile(width, len(numbers))
    high = _LowQuantile(width, len(numbers))  # of the negated values
    least = np.full(width, np.inf)
    most = np.full(width, -np.inf)
    total = np.zeros(width)
    squares = np.zeros(width)  # of the distances from the mean
    rows = max(2 * low.kept, _LEAST_ROWS)
    for seen in range(0, len(numbers), rows):
        part = numbers[seen : seen + rows]
        size = len(part)
        block = read(part).reshape(size, width).T.astype(np.float64, order="C")
        low.add(block)
        high.add(-block)
        least = np.minimum(least, block.min(axis=1))
        most = np.maximum(most, block.max(axis=1))
        sums = block.sum(axis=1)
        block -= sums[:, None] / size
        squares += np.einsum("ij,ij->i", block, block)
        if seen:  # as Chan, Golub and LeVeque merge variances
            squares += (sums / size - total / seen) ** 2 * (seen * size / (seen + size))
        total += sums
    quantiles = [np.where(np.isnan(least), np.nan, each) for each in (low.result(), -high.result())]
    found = total / len(numbers), np.sqrt(squares / len(numbers)), least, most, *quantiles
    return Stats(*(each.reshape(shape) for each in found))


def stats(ring: Ring, lens: Lens) -> dict[str, Any]:
    def observations(store: Store, part: np.ndarray) -> np.ndarray:
        return store.fetch(2 * part[:, None], True)(ring.threads)[0]

    def values(column: Column, part: np.ndarray) -> np.ndarray:
        return column.take(part, part % ring.schema.capacity)

    def of(leaf: Leaf, read: Read) -> Stats | None:
        return None if _is_image(leaf) else _measure(read, numbers, leaf.shape)

    with ring.lock, np.errstate(invalid="ignore", over="ignore"):
        numbers = lens.scope.ids(ring) - ring.base
        if not len(numbers):
            raise ValueError("There are no transitions, so there are no statistics. Add some first.")
        stores = zip(ring.observation.leaves, ring.stores, strict=True)
        obs = ring.observation.join([of(leaf, partial(observations, store)) for leaf, store in stores])
        rewards, *others = (partial(values, column) for column in ring.given_columns())
        leaves = [leaf for tree in (ring.action, *ring.fields.values()) for leaf in tree.leaves]
        columns = [_measure(rewards, numbers, ring.schema.reward_shape), *map(of, leaves, others)]
        action, fields = actions_and_fields(ring, ring.fields, columns)
    return {"obs": obs, "action": action, "reward": columns[0], "fields": fields}
