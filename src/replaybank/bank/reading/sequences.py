"""Selecting sequences of consecutive steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from replaybank import _core
from replaybank._arguments import whole_number
from replaybank.bank.batches import Sequences
from replaybank.bank.reading.keys import Keys
from replaybank.bank.reading.selection import Lens, Selection, gather, step_columns, weighting, with_discounts
from replaybank.bank.ring import Ring
from replaybank.sampling import sequences
from replaybank.sampling.chain import FIRST, NONE, TERMINATED


def _places(ring: Ring, lens: Lens, size: int, length: int, cross_episodes: bool) -> np.ndarray:
    scope = lens.scope
    lens.outlet.refuse_recording()
    scope.refuse_empty(ring)
    draw = partial(sequences.draw, ring, size, length, cross_episodes, ring.rng, members=scope.members(ring))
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
) -> Callable[[], Sequences]:
    chosen = None if keys is None else Keys(ring, keys)
    length = whole_number("length", length)
    beta, within_batch = weighting(beta, normalize)
    size = ring.batch_size(batch_size, steps=min(length, 2 * ring.schema.capacity))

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
        obs = (chosen or ring.observation).sides(sides)[0]
        return Sequences(
            obs,
            action,
            reward,
            is_first,
            is_last,
            is_terminal,
            ids,
            weight,
            with_discounts(fields, discounts),
        )

    with ring.lock:
        places = _places(ring, lens, size, length, bool(cross_episodes))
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
            _weights(ring, lens, numbers[:, 0], beta, within_batch),
        ]
        saved = ring.saved_columns
        selection = Selection(
            (chosen or ring).stores,
            places.reshape(-1, 1),
            True,
            (size, length),
            columns[:saved],
            others + columns[saved:],
        )
        return gather(ring, lens.outlet, selection, build)
