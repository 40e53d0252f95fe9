"""Selecting the steps at given offsets from some transitions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import index
from typing import Any, NamedTuple

import numpy as np

from replaybank.bank.batches import Windows
from replaybank.bank.reading.keys import Keys
from replaybank.bank.reading.selection import (
    Lens,
    Selection,
    draw,
    gather,
    numbers_of,
    step_columns,
    with_discounts,
)
from replaybank.bank.ring import Ring
from replaybank.sampling import offsets
from replaybank.schema import values

_MOST_OFFSETS = 4096  # in one list
_OTHERS = 6  # `is_terminal`, the masks and the weights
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


class _Observed(NamedTuple):
    """Some of the observation's arrays, which have the same offsets."""

    keys: Keys | None  # None for all
    offsets: tuple[int, ...]


def _observed(ring: Ring, obs: Any, keys: Any) -> list[_Observed]:
    if not isinstance(obs, Mapping):
        return [_Observed(None if keys is None else Keys(ring, keys), _offsets("obs", obs))]
    if keys is not None or not obs:
        raise ValueError("As a dict, obs names the keys to give. Name at least one, and leave keys out.")
    names = Keys(ring, obs, "obs as a dict of offsets").keys
    return [_Observed(Keys(ring, [key]), _offsets(f"obs[{key!r}]", obs[key])) for key in names]


def _spread(
    ring: Ring, numbers: np.ndarray, keys: Keys | None, plan: offsets.OffsetPlan, pad: str
) -> tuple[offsets.Spread, Selection]:
    """The selection has only the observations."""
    width = plan.bounds[1]
    if len(plan.table) and plan.table.item(0) < 0:
        ring.index.link_back(ring.oldest, ring.count)
    found = offsets.spread(numbers, plan, pad == "zero", ring)
    order = (numbers.argsort()[:, None] * width + plan.rising).ravel()
    places = found.numbers[_OBS].reshape(-1, 1)
    return found, Selection((keys or ring).stores, places, order, (len(numbers), width), [], [])


def _one_more_key(
    ring: Ring, lens: Lens, numbers: np.ndarray, part: _Observed, pad: str
) -> Callable[[Windows], None]:
    """Gives the function that decodes it into windows whose `obs`, `is_terminal` and `obs_mask` are dicts."""
    keys = part.keys
    assert keys is not None
    found, selection = _spread(ring, numbers, keys, offsets.plan((part.offsets,)), pad)
    fetched = lens.outlet.fetch(selection.stores, selection.places, selection.order)

    def put(windows: Windows) -> None:
        flags = [found.is_terminal, found.masks[_OBS]]
        sides, (is_terminal, mask) = lens.outlet.finish(fetched, selection.lead, flags, ring.threads)
        (key,) = keys.keys
        windows.obs.update(keys.sides(sides)[0])
        windows.is_terminal[key] = is_terminal
        windows.obs_mask[key] = mask

    return put


def check_pad(pad: Any) -> None:
    if type(pad) is not str or pad not in ("edge", "zero"):
        raise ValueError(f'pad must be "edge" or "zero", not {pad!r}.')


def observation_bytes(ring: Ring, keys: Keys | None) -> int:
    return sum([store.geometry.obs_bytes for store in (keys or ring).stores])


def around(
    ring: Ring, lens: Lens, numbers: np.ndarray, weights: np.ndarray | None, keys: Keys | None,
    plan: offsets.OffsetPlan, pad: str,
) -> Callable[[], Windows]:  # fmt: skip
    """The windows of a plan with all four lists. Hold the ring's lock."""
    found, selection = _spread(ring, numbers, keys, plan, pad)
    for number, column in enumerate(step_columns(ring, lens.shows_discounts)):
        kind = _REWARD if number == 0 else _ACTION if number < ring.action_columns.stop else _FIELDS
        selection.columns.append(column.take(found.numbers[kind], found.slots[kind]))
        if pad == "zero":
            selection.columns[-1][~found.masks[kind]] = 0
    ids = numbers + ring.base if ring.base else numbers
    weights = np.ones(len(numbers), np.float32) if weights is None else weights
    selection.others.extend([found.is_terminal, *found.masks, weights])
    if len(selection.columns) > ring.saved_columns:
        selection.others.append(selection.columns.pop())

    def build(sides: Any, action: Any, reward: Any, fields: Any, *others: Any) -> Windows:
        *flags, weight = others[:_OTHERS]
        obs = (keys or ring.observation).sides(sides)[0]
        fields = with_discounts(fields, others[_OTHERS:])
        return Windows._make([obs, action, reward, fields, *flags, ids, weight])

    return gather(ring, lens.outlet, selection, build)


def _by_key(finish: Callable[[], Windows], other_keys: Sequence[Callable[[Windows], None]]) -> Windows:
    windows = finish()
    windows = windows._replace(
        is_terminal=dict.fromkeys(windows.obs, windows.is_terminal),
        obs_mask=dict.fromkeys(windows.obs, windows.obs_mask),
    )
    for put in other_keys:
        put(windows)
    return windows


def _windows(
    ring: Ring, lens: Lens, size: Any, choose: Callable[[int], Any], lists: Sequence[Any], keys: Any, pad: str
) -> Callable[[], Windows]:
    first, *later = parts = _observed(ring, lists[_OBS], keys)
    steps = tuple(map(_offsets, ("action", "reward", "fields"), lists[_ACTION:]))
    check_pad(pad)
    obs_width = obs_bytes = 0
    for part in parts:
        obs_width += len(part.offsets)
        obs_bytes += len(part.offsets) * observation_bytes(ring, part.keys)
    size = ring.window_batch_size(size, obs_bytes, [obs_width, *map(len, steps)])
    with ring.lock:
        numbers, weights = choose(size)
        finish = around(ring, lens, numbers, weights, first.keys, offsets.plan((first.offsets, *steps)), pad)
        if not isinstance(lists[_OBS], Mapping):
            return finish
        return partial(_by_key, finish, [_one_more_key(ring, lens, numbers, part, pad) for part in later])


def sample_windows(
    ring: Ring, lens: Lens, batch_size: int, *, obs: Any = (0,), action: Any = (0,), reward: Any = (0,),
    fields: Any = (0,), keys: Any = None, pad: str = "edge", beta: float = 0.4, normalize: str = "batch",
    newest: int | None = None,
) -> Callable[[], Windows]:  # fmt: skip
    lens = lens.among(newest)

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
