"""Choosing the transitions of a batch, and turning a `Selection` into arrays.

A batch is made in two stages. The first, under the ring's lock, chooses it and copies everything but its
compressed frames. It gives a function that decodes those with no lock, at any later time, on any thread.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replaybank import _core
from replaybank._arguments import either, fraction, whole_number
from replaybank.bank.batches import Batch
from replaybank.bank.reading import dead_ends, mixed_ids
from replaybank.bank.reading.keys import Keys
from replaybank.bank.ring import Ring
from replaybank.sampling import episodes, n_step
from replaybank.sampling.chain import ENDS
from replaybank.sampling.priorities import Priorities
from replaybank.schema import action_scales, values
from replaybank.schema.schema import DISCOUNT
from replaybank.schema.tree import Tree
from replaybank.storage.base import Order, Store
from replaybank.storage.columns import Column
from replaybank.storage.outlet import HOST, Outlet

T = TypeVar("T")
_SCALINGS = "buffer", "batch"  # of the weights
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


class Lens(NamedTuple):
    """How a ring is read: which of its transitions, and where they go."""

    scope: Scope = Scope()
    outlet: Outlet = HOST
    shows_discounts: bool = False  # even if the ring has none, as for a mixture with one that has

    def among(self, newest: Any) -> "Lens":
        """One that draws among so many of its newest transitions, or among all if that is None."""
        return self if newest is None else self._replace(scope=Newest(self.scope, newest))


class Selection(NamedTuple):
    """What makes a batch. Every sampler makes one, with new arrays."""

    stores: Sequence[Store]
    places: np.ndarray  # of the observations, as `Store.fetch` takes them
    order: Order
    lead: tuple[int, ...] | None  # the shape that the observations' first axis is split into
    columns: list[np.ndarray]  # the values of the reward, the action and the fields
    others: list[np.ndarray]  # flags, masks and weights, and then any discounts


def step_columns(ring: Ring, shows_discounts: bool = False) -> list[Column]:
    """Those of single steps, which have their own discounts where a `Batch` has those of its sums."""
    columns = ring.given_columns()
    return [*columns, ring.discounts] if shows_discounts or ring.schema.has_discounts else columns


def with_discounts(fields: dict[str, Any], arrays: Sequence[Any]) -> dict[str, Any]:
    """`arrays` has the values of any discounts that `step_columns` gave."""
    return fields | {DISCOUNT: arrays[0]} if arrays else fields


def actions_and_fields(ring: Ring, trees: dict[str, Tree], arrays: list[Any]) -> tuple[Any, dict[str, Any]]:
    """Put together an array for each of the ring's columns, as they were when `trees` were its fields."""
    fields = {}
    for name, tree in trees.items():
        fields[name] = tree.join(arrays[ring.field_columns[name]])
    return arrays[1] if ring.action.is_flat else ring.action.join(arrays[ring.action_columns]), fields


def gather(ring: Ring, outlet: Outlet, selection: Selection, build: Callable[..., T]) -> Callable[[], T]:
    """Hold the ring's lock. `build` gets the stores' sides, the action, reward and fields, and the others."""
    stores, places, order, lead, columns, others = selection
    fetched = outlet.fetch(stores, places, order)
    trees = ring.fields

    def finish() -> T:
        sides, sent = outlet.finish(fetched, lead, columns + others, ring.threads)
        action, fields = actions_and_fields(ring, trees, sent)
        return build(sides, action, sent[0], fields, *sent[len(columns) :])

    return finish


def weighting(beta: Any, normalize: Any) -> tuple[float, bool]:
    """`beta`, and whether the weights are scaled within the batch."""
    if type(normalize) is not str or normalize not in _SCALINGS:
        normalize = either("normalize", normalize, *_SCALINGS)
    if type(beta) is not float or not 0 <= beta <= 1:
        beta = fraction("beta", beta)
    return beta, normalize == "batch"


def draw(
    ring: Ring, lens: Lens, size: int, beta: float, normalize: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Transitions, and with priorities their weights."""
    beta, within_batch = weighting(beta, normalize)
    lens.outlet.refuse_recording()
    lens.scope.refuse_empty(ring)
    if ring.priorities is None:
        return lens.scope.uniform(ring, size), None
    ring.priorities.note_batch()
    return lens.scope.by_priority(ring, size, beta, within_batch)


def numbers_of(ring: Ring, lens: Lens, ids: Any, most_axes: int = 1) -> np.ndarray:
    array = values.numeric("ids", ids)
    if array.ndim > most_axes or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"ids must be a list of integers, not {array.dtype} of shape {array.shape}.")
    lens.scope.refuse_others(ring, array)
    return array.astype(np.int64) - ring.base


def _transitions(
    ring: Ring,
    lens: Lens,
    numbers: np.ndarray,
    weights: np.ndarray | None,
    follow: n_step.Follower,
    keys: Keys | None,
) -> Callable[[], Batch]:
    places, slots, rewards, _, discounts, endings = follow(ring, numbers, ENDS, n_step.NO_LIMITS)
    given = ring.given_columns() if ring.action_scale == action_scales.SB3 else ring.columns
    columns = [rewards.squeeze(-1), *_core.take_columns(given[1 : ring.saved_columns], numbers, slots)]
    others = _core.outcomes(endings, discounts)
    if weights is not None:
        others[-1] = weights
    ids = numbers + ring.base if ring.base else numbers
    tree = keys or ring.observation
    stores = (keys or ring).stores

    def build(
        sides: Any,
        action: Any,
        reward: Any,
        fields: Any,
        terminated: Any,
        truncated: Any,
        discount: Any,
        weight: Any,
    ) -> Batch:
        obs, next_obs = sides[0] if tree.is_flat else tree.sides(sides)
        return Batch(obs, action, reward, next_obs, terminated, truncated, discount, ids, weight, fields)

    return gather(ring, lens.outlet, Selection(stores, places, False, None, columns, others), build)


def _follower(ring: Ring, n_steps: Any, gamma: Any) -> n_step.Follower:
    if type(n_steps) is not int or not 1 <= n_steps <= n_step.MAX_STEPS:
        n_steps = whole_number("n_steps", n_steps, 1, n_step.MAX_STEPS)
    return ring.follower(n_steps, ring.gamma if gamma is None else fraction("gamma", gamma))


def sample(
    ring: Ring,
    lens: Lens,
    batch_size: int,
    *,
    n_steps: int = 1,
    gamma: float | None = None,
    beta: float = 0.4,
    normalize: str = "batch",
    keys: Any = None,
    newest: int | None = None,
) -> Callable[[], Batch]:
    if newest is not None:
        lens = lens.among(newest)
    chosen = None if keys is None else Keys(ring, keys)
    if type(batch_size) is not int or not 0 <= batch_size <= ring.max_batch:
        batch_size = ring.batch_size(batch_size)
    with ring.lock:
        follow = _follower(ring, n_steps, gamma)
        numbers, weights = draw(ring, lens, batch_size, beta, normalize)
        if ring.index.lacks_finals:
            numbers, weights = dead_ends.redrawn(ring, lens.scope, numbers, weights, beta, normalize)
        return _transitions(ring, lens, numbers, weights, follow, chosen)


def get(
    ring: Ring, lens: Lens, ids: Any, n_steps: int, gamma: float | None, keys: Any
) -> Callable[[], Batch]:
    chosen = None if keys is None else Keys(ring, keys)
    ids = values.numeric("ids", ids)
    ring.batch_size(ids.size, "ids")
    with ring.lock:
        numbers = numbers_of(ring, lens, ids).ravel()
        return _transitions(ring, lens, numbers, None, _follower(ring, n_steps, gamma), chosen)
