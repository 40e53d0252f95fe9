"""Reading batches of transitions, sequences and windows.

Each is made in two stages. The first, under the ring's lock, chooses the transitions and copies everything
but their compressed frames. It gives a function that decodes those with no lock, at any later time, on any
thread.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank._arguments import fraction, whole_number
from replaybank.bank.batches import Batch, Sequences, Windows
from replaybank.bank.ring import Ring
from replaybank.bank.scope import Lens
from replaybank.codec.machine import kernel
from replaybank.sampling import offsets, sequences, windows
from replaybank.sampling.chain import BROKEN, CUT, ENDS, FIRST, NONE, TERMINATED, TRUNCATED
from replaybank.schema import values

_MOST_OFFSETS = 4096  # in one list


def actions_and_fields(ring: Ring, arrays: list[Any]) -> tuple[Any, dict[str, Any]]:
    """Put together an array for each of the ring's columns."""
    fields = {}
    for name, tree in ring.fields.items():
        fields[name] = tree.join(arrays[ring.field_columns[name]])
    return ring.action.join(arrays[ring.action_columns]), fields


def _is_within_batch(normalize: Any) -> bool:
    if type(normalize) is not str or normalize not in ("buffer", "batch"):
        raise ValueError(f'normalize must be "buffer" or "batch", not {normalize!r}.')
    return normalize == "batch"


def _draw(
    ring: Ring, lens: Lens, size: int, beta: float, normalize: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Transitions, and with priorities their weights."""
    beta, within_batch = fraction("beta", beta), _is_within_batch(normalize)
    lens.outlet.refuse_recording()
    lens.scope.refuse_empty(ring)
    if ring.priorities is None:
        return lens.scope.uniform(ring, size), None
    ring.priorities.note_batch()
    return lens.scope.by_priority(ring, size, beta, within_batch)


def _numbers(ring: Ring, lens: Lens, ids: Any, most_axes: int = 1) -> np.ndarray:
    array = values.numeric("ids", ids)
    if array.ndim > most_axes or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"ids must be a list of integers, not {array.dtype} of shape {array.shape}.")
    lens.scope.refuse_others(ring, array)
    return array.astype(np.int64) - ring.base


@kernel
def _read_endings(
    marks: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, discount: np.ndarray, ones: np.ndarray
) -> None:
    for item, mark in enumerate(marks):
        terminated[item], truncated[item] = mark & TERMINATED != 0, mark & (TRUNCATED | CUT | BROKEN) != 0
        discount[item], ones[item] = 0 if terminated[item] else discount[item], 1


def _transitions(
    ring: Ring, lens: Lens, numbers: np.ndarray, weights: np.ndarray | None, n_steps: int, gamma: float
) -> Callable[[], Batch]:
    found = windows.follow(numbers, ring.chain, ENDS, ring.rewards.array, n_steps, gamma)
    fetched, arrays = lens.outlet.fetch(ring.stores, found.places), [found.rewards.ravel()]
    for column in ring.given_columns()[1:]:
        arrays.append(column.take(numbers, found.slots))
    ids, size, discount = numbers + ring.base if ring.base else numbers, len(numbers), found.discounts.ravel()
    terminated, truncated, weight = np.empty(size, bool), np.empty(size, bool), np.empty(size, np.float32)
    _read_endings(found.endings, terminated, truncated, discount, weight)
    arrays += terminated, truncated, discount, weight if weights is None else weights

    def finish() -> Batch:
        sides, sent = lens.outlet.finish(fetched, None, arrays, ring.threads)
        (obs, next_obs), (action, fields) = ring.observation.sides(sides), actions_and_fields(ring, sent)
        return Batch(obs, action, sent[0], next_obs, sent[-4], sent[-3], sent[-2], ids, sent[-1], fields)

    return finish


def _window(ring: Ring, n_steps: Any, gamma: Any) -> tuple[int, float]:
    n_steps = whole_number("n_steps", n_steps, 1, windows.MAX_STEPS)
    return n_steps, ring.gamma if gamma is None else fraction("gamma", gamma)


def sample(
    ring: Ring,
    lens: Lens,
    batch_size: int,
    *,
    n_steps: int = 1,
    gamma: float | None = None,
    beta: float = 0.4,
    normalize: str = "batch",
) -> Callable[[], Batch]:
    (n_steps, gamma), size = _window(ring, n_steps, gamma), ring.batch_size(batch_size)
    with ring.lock:
        numbers, weights = _draw(ring, lens, size, beta, normalize)
        return _transitions(ring, lens, numbers, weights, n_steps, gamma)


def get(ring: Ring, lens: Lens, ids: Any, n_steps: int, gamma: float | None) -> Callable[[], Batch]:
    ids = values.numeric("ids", ids)
    ring.batch_size(ids.size, "ids")
    with ring.lock:
        return _transitions(
            ring, lens, _numbers(ring, lens, ids).ravel(), None, *_window(ring, n_steps, gamma)
        )


def sample_sequences(
    ring: Ring,
    lens: Lens,
    batch_size: int,
    length: int,
    *,
    cross_episodes: bool = False,
    beta: float = 0.4,
    normalize: str = "batch",
) -> Callable[[], Sequences]:
    length, beta, within_batch = (
        whole_number("length", length),
        fraction("beta", beta),
        _is_within_batch(normalize),
    )
    shape = ring.batch_size(batch_size, steps=min(length, 2 * ring.schema.capacity)), length
    scope, priorities = lens.scope, ring.priorities
    with ring.lock:
        lens.outlet.refuse_recording()
        scope.refuse_empty(ring)
        how: tuple[Any, Any] = partial(scope.uniform, ring), None
        if priorities is not None:
            priorities.note_batch()
            how = lambda size: scope.by_priority(ring, int(size), 0, False)[0], priorities.masses
        places = sequences.draw(ring.chain, *shape, bool(cross_episodes), ring.rng, *how, scope.members(ring))
        numbers, closing = places >> 1, places & 1 != 0
        slots = numbers % ring.schema.capacity
        fetched = lens.outlet.fetch(ring.stores, places.reshape(-1, 1), True)
        taken = [column.take(numbers, slots) for column in ring.given_columns()]
        marks, ids = ring.boundaries.marks[slots], np.where(closing, NONE, numbers + ring.base)
        if priorities is None:
            weights = np.ones(shape[0], np.float32)
        elif within_batch:
            weights = priorities.weights(numbers[:, 0], beta, True)
        else:
            weights = scope.weights(ring, numbers[:, 0], beta)

    def finish() -> Sequences:
        for array in taken:
            array[closing] = 0
        flags = [(marks & FIRST != 0) & ~closing, closing, (marks & TERMINATED != 0) & closing]
        sides, sent = lens.outlet.finish(fetched, shape, [*taken, *flags, weights], ring.threads)
        (obs,), (action, fields) = ring.observation.sides(sides), actions_and_fields(ring, sent)
        return Sequences(obs, action, sent[0], sent[-4], sent[-3], sent[-2], ids, sent[-1], fields)

    return finish


def _offsets(name: str, given: Any) -> tuple[int, ...]:
    try:
        if len(given) > _MOST_OFFSETS:
            raise ValueError(f"{name} has {len(given):,} offsets, over {_MOST_OFFSETS:,}. Ask for fewer.")
        if isinstance(given, str | bytes | dict | set) or bool in map(type, given):
            raise TypeError
        whole = tuple(map(index, given))
    except TypeError:
        raise ValueError(
            f"{name} must be a list of offsets in whole steps, such as (0, 1) or range(16), not "
            f"{given!r:.80}."
        ) from None
    if whole and not -offsets.MAX_OFFSET <= min(whole) <= max(whole) <= offsets.MAX_OFFSET:
        raise ValueError(
            f"{name} has an offset of more than {offsets.MAX_OFFSET:,} steps. Ask for a nearer one."
        )
    return whole


def _keys(ring: Ring, keys: Any) -> list[Any]:
    space = ring.observation.space
    if not isinstance(space, spaces.Dict):
        raise ValueError(f"keys is for a Dict observation, but this one is {space}. Leave it out.")
    if isinstance(keys, str) or not np.iterable(keys):
        raise ValueError(f"keys must be a list of some of {list(space.spaces)}, not {keys!r}.")
    if unknown := [key for key in keys if key not in list(space.spaces)]:
        raise ValueError(f"The observation has no key {unknown[0]!r}. Its keys are {list(space.spaces)}.")
    return [key for key in space.spaces if key in keys]


def _windows(
    ring: Ring, lens: Lens, size: Any, choose: Callable[[int], Any], lists: Sequence[Any], keys: Any, pad: str
) -> Callable[[], Windows]:
    plan = offsets.plan(tuple(map(_offsets, ("obs", "action", "reward", "fields"), lists)))
    if type(pad) is not str or pad not in ("edge", "zero"):
        raise ValueError(f'pad must be "edge" or "zero", not {pad!r}.')
    tree, stores, width = ring.observation, ring.stores, plan.bounds[1]
    if keys is not None:
        keys = _keys(ring, keys)
        stores = [store for leaf, store in zip(tree.leaves, stores, strict=True) if leaf.path[0] in keys]
    size = ring.window_batch_size(size, stores, list(map(len, lists)))
    with ring.lock:
        (numbers, weights), chain = choose(size), ring.chain
        looks_back = bool(len(plan.table)) and plan.table.item(0) < 0
        found = offsets.spread(
            numbers, plan, pad == "zero", chain, ring.boundaries.back(chain.oldest, chain.count, looks_back)
        )
        order = (numbers.argsort()[:, None] * width + plan.rising).ravel()
        fetched = lens.outlet.fetch(stores, found.numbers[0].reshape(-1, 1), order)
        arrays = []
        for number, column in enumerate(ring.given_columns()):
            part = 2 if number == 0 else 1 if number < ring.action_columns.stop else 3
            arrays.append(column.take(found.numbers[part], found.slots[part]))
            if pad == "zero":
                arrays[-1][~found.masks[part]] = 0
        ids = numbers + ring.base if ring.base else numbers
    arrays += found.is_terminal, *found.masks, np.ones(size, np.float32) if weights is None else weights

    def finish() -> Windows:
        sides, sent = lens.outlet.finish(fetched, (size, width), arrays, ring.threads)
        if keys is None:
            (obs,) = tree.sides(sides)
        else:
            decoded = iter(sides)
            whole = tree.join([next(decoded)[0] if leaf.path[0] in keys else None for leaf in tree.leaves])
            obs = {key: whole[key] for key in keys}
        action, fields = actions_and_fields(ring, sent)
        return Windows(obs, action, sent[0], fields, *sent[-6:-1], ids, sent[-1])  # type: ignore[call-arg]

    return finish


def sample_windows(
    ring: Ring, lens: Lens, batch_size: int, *, obs: Any = (0,), action: Any = (0,), reward: Any = (0,),
    fields: Any = (0,), keys: Any = None, pad: str = "edge", beta: float = 0.4, normalize: str = "batch",
) -> Callable[[], Windows]:  # fmt: skip
    def choose(size: int) -> tuple[np.ndarray, np.ndarray | None]:
        return _draw(ring, lens, size, beta, normalize)

    return _windows(ring, lens, batch_size, choose, (obs, action, reward, fields), keys, pad)


def get_windows(
    ring: Ring, lens: Lens, ids: Any, lists: Sequence[Any], keys: Any, pad: str
) -> Callable[[], Windows]:
    ids = values.numeric("ids", ids)
    return _windows(
        ring, lens, ids.size, lambda _: (_numbers(ring, lens, ids).ravel(), None), lists, keys, pad
    )


def locate(ring: Ring, lens: Lens, ids: Any) -> tuple[np.ndarray, np.ndarray]:
    with ring.lock:
        numbers, chain = _numbers(ring, lens, ids, 32), ring.chain
        firsts, distances = offsets.locate(
            numbers.ravel(), chain, ring.boundaries.back(chain.oldest, chain.count)
        )
        return (firsts + ring.base).reshape(numbers.shape), distances.reshape(numbers.shape)


def future(ring: Ring, lens: Lens, ids: Any, gamma: float | None) -> np.ndarray:
    gamma = 1.0 if gamma is None else fraction("gamma", gamma)
    with ring.lock:
        numbers = _numbers(ring, lens, ids, 32)
        return (offsets.future(numbers.ravel(), gamma, ring.chain, ring.rng) + ring.base).reshape(
            numbers.shape
        )
