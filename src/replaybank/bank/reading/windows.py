"""Selecting the steps at given offsets from some transitions."""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.bank.batches import Windows
from replaybank.bank.reading.selection import Lens, Selection, draw, gather, numbers_of
from replaybank.bank.ring import Ring
from replaybank.sampling import offsets
from replaybank.schema import values

_MOST_OFFSETS = 4096  # in one list
_OBS, _ACTION, _REWARD, _FIELDS = range(4)  # the lists of offsets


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
    tree = ring.observation
    stores = ring.stores
    width = plan.bounds[1]
    if keys is not None:
        keys = _keys(ring, keys)
        stores = [store for leaf, store in zip(tree.leaves, stores, strict=True) if leaf.path[0] in keys]
    size = ring.window_batch_size(size, stores, list(map(len, lists)))

    def build(sides: Any, action: Any, reward: Any, fields: Any, *others: Any) -> Windows:
        is_terminal, obs_mask, action_mask, reward_mask, fields_mask, weight = others
        if keys is None:
            (obs,) = tree.sides(sides)
        else:
            decoded = iter(sides)
            whole = tree.join([next(decoded)[0] if leaf.path[0] in keys else None for leaf in tree.leaves])
            obs = {key: whole[key] for key in keys}
        return Windows(
            obs,
            action,
            reward,
            fields,
            is_terminal,
            obs_mask,
            action_mask,
            reward_mask,
            fields_mask,
            ids,
            weight,
        )

    with ring.lock:
        numbers, weights = choose(size)
        if len(plan.table) and plan.table.item(0) < 0:
            ring.index.link_back(ring.oldest, ring.count)
        found = offsets.spread(numbers, plan, pad == "zero", ring)
        columns = []
        for number, column in enumerate(ring.given_columns()):
            part = _REWARD if number == 0 else _ACTION if number < ring.action_columns.stop else _FIELDS
            columns.append(column.take(found.numbers[part], found.slots[part]))
            if pad == "zero":
                columns[-1][~found.masks[part]] = 0
        ids = numbers + ring.base if ring.base else numbers
        others = [found.is_terminal, *found.masks, np.ones(size, np.float32) if weights is None else weights]
        order = (numbers.argsort()[:, None] * width + plan.rising).ravel()
        places = found.numbers[_OBS].reshape(-1, 1)
        return gather(
            ring, lens.outlet, Selection(stores, places, order, (size, width), columns, others), build
        )


def sample_windows(
    ring: Ring, lens: Lens, batch_size: int, *, obs: Any = (0,), action: Any = (0,), reward: Any = (0,),
    fields: Any = (0,), keys: Any = None, pad: str = "edge", beta: float = 0.4, normalize: str = "batch",
) -> Callable[[], Windows]:  # fmt: skip
    def choose(size: int) -> tuple[np.ndarray, np.ndarray | None]:
        return draw(ring, lens, size, beta, normalize)

    return _windows(ring, lens, batch_size, choose, (obs, action, reward, fields), keys, pad)


def get_windows(
    ring: Ring, lens: Lens, ids: Any, lists: Sequence[Any], keys: Any, pad: str
) -> Callable[[], Windows]:
    ids = values.numeric("ids", ids)
    return _windows(
        ring, lens, ids.size, lambda _: (numbers_of(ring, lens, ids).ravel(), None), lists, keys, pad
    )
