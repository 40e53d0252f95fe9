"""Selecting sequences of consecutive steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from replaybank import _core
from replaybank._arguments import whole_number
from replaybank.bank.batches import Sequences
from replaybank.bank.reading.keys import Keys
from replaybank.bank.reading.selection import (
    Lens,
    Selection,
    gather,
    numbers_of,
    step_columns,
    weighting,
    with_discounts,
)
from replaybank.bank.ring import Ring
from replaybank.sampling import sequences
from replaybank.sampling.chain import FIRST, NONE, TERMINATED
from replaybank.schema import values


def _places(ring: Ring, lens: Lens, size: int, length: int, cross_episodes: bool) -> np.ndarray:
    scope = lens.scope
    lens.outlet.refuse_recording()
    scope.refuse_empty(ring)
    draw = partial(
        sequences.draw,
        ring,
        size,
        length,
        cross_episodes,
        ring.rng,
        members=scope.members(ring),
        oldest=scope.oldest(ring),
    )
    if ring.priorities is None:
        return draw(partial(scope.uniform, ring))
    ring.priorities.note_batch()
    return draw(lambda count: scope.by_priority(ring, count, 0, False)[0], ring.priorities.scaled_priorities)


def _weights(ring: Ring, lens: Lens, firsts: np.ndarray, beta: float, within_batch: bool) -> np.ndarray:
    if ring.priorities is None:
        return np.ones(len(firsts), np.float32)
    return (
        ring.priorities.weights(firsts, beta, True)
        if within_batch
        else lens.scope.weights(ring, firsts, beta)
    )


def _sequences(
    ring: Ring, lens: Lens, places: np.ndarray, weights: np.ndarray, keys: Keys | None
) -> Callable[[], Sequences]:
    """Hold the ring's lock."""
    numbers = places >> 1
    is_closing = places & 1 != 0
    slots = numbers % ring.schema.capacity
    columns = _core.take_columns(step_columns(ring, lens.shows_discounts), numbers, slots)
    for array in columns:
        array[is_closing] = 0
    flags = ring.index.flags[slots]
    ids = np.where(is_closing, NONE, numbers + ring.base)
    others = [
        (flags & FIRST != 0) & ~is_closing,
        is_closing,
        (flags & TERMINATED != 0) & is_closing,
        weights,
    ]
    if len(columns) > ring.saved_columns:
        others.append(columns.pop())

    def build(
        sides: Any,
        action: Any,
        reward: Any,
        fields: Any,
        is_first: Any,
        is_last: Any,
        is_terminal: Any,
        weight: Any,
        *discounts: Any,
    ) -> Sequences:
        obs = (keys or ring.observation).sides(sides)[0]
        fields = with_discounts(fields, discounts)
        return Sequences(obs, action, reward, is_first, is_last, is_terminal, ids, weight, fields)

    selection = Selection((keys or ring).stores, places.reshape(-1, 1), True, places.shape, columns, others)
    return gather(ring, lens.outlet, selection, build)


def sample_sequences(
    ring: Ring,
    lens: Lens,
    batch_size: int,
    length: int,
    *,
    cross_episodes: bool = False,
    beta: float = 0.4,
    normalize: str = "batch",
    keys: Any = None,
    newest: int | None = None,
) -> Callable[[], Sequences]:
    lens = lens.among(newest)
    chosen = None if keys is None else Keys(ring, keys)
    length = whole_number("length", length)
    beta, within_batch = weighting(beta, normalize)
    size = ring.batch_size(batch_size, steps=min(length, 2 * ring.schema.capacity))
    with ring.lock:
        places = _places(ring, lens, size, length, bool(cross_episodes))
        weights = _weights(ring, lens, places[:, 0] >> 1, beta, within_batch)
        return _sequences(ring, lens, places, weights, chosen)


def _refuse_short(id: int, length: int, cross_episodes: bool) -> NoReturn:
    hint = "" if cross_episodes else ", pass cross_episodes=True,"
    raise KeyError(
        f"Fewer than {length:,} steps can be read from the id {id}. Ask for a shorter "
        f"sequence{hint} or use get_windows, which pads."
    )


def get_sequences(
    ring: Ring, lens: Lens, ids: Any, length: int, cross_episodes: bool, keys: Any
) -> Callable[[], Sequences]:
    chosen = None if keys is None else Keys(ring, keys)
    length = whole_number("length", length)
    ids = values.numeric("ids", ids)
    ring.batch_size(max(ids.size, 1), "ids", length)
    with ring.lock:
        starts = 2 * numbers_of(ring, lens, ids).ravel()
        places = np.empty((len(starts), length), np.int64)
        filled = _core.fill_sequences(ring, starts, bool(cross_episodes), lens.scope.members(ring), places)
        if filled < len(starts):
            short = starts[~np.isin(starts, places[:filled, 0])]
            _refuse_short(short.item(0) // 2 + ring.base, length, cross_episodes)
        return _sequences(ring, lens, places, np.ones(len(starts), np.float32), chosen)
