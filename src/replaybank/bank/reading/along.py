"""What lies along given transitions' episodes: their starts, futures, returns, priorities and metas."""

from typing import Any

import numpy as np

from replaybank._arguments import fraction
from replaybank.bank.bookkeeping import metas
from replaybank.bank.reading.selection import Lens, numbers_of
from replaybank.bank.ring import Ring
from replaybank.sampling import offsets, returns


def locate(ring: Ring, lens: Lens, ids: Any) -> tuple[np.ndarray, np.ndarray]:
    with ring.lock:
        numbers = numbers_of(ring, lens, ids, 32)
        ring.index.link_back(ring.oldest, ring.count)
        firsts, distances = offsets.locate(numbers.ravel(), ring)
        return (firsts + ring.base).reshape(numbers.shape), distances.reshape(numbers.shape)


def future(ring: Ring, lens: Lens, ids: Any, gamma: float | None) -> np.ndarray:
    gamma = 1.0 if gamma is None else fraction("gamma", gamma)
    with ring.lock:
        numbers = numbers_of(ring, lens, ids, 32)
        found = offsets.future(numbers.ravel(), gamma, ring, ring.rng)
        return (found + ring.base).reshape(numbers.shape)


def returns_to_go(ring: Ring, lens: Lens, ids: Any, gamma: float | None) -> np.ndarray:
    gamma = ring.gamma if gamma is None else fraction("gamma", gamma)
    with ring.lock:
        numbers = numbers_of(ring, lens, ids, 32)
        if ring.rewards.is_lent:
            ring.returns.forget()
        version = ring.base, ring.count, ring.index.edits, ring.index.cuts
        return ring.returns.of(ring, numbers.ravel(), gamma, version).reshape(
            numbers.shape + ring.schema.reward_shape
        )


def priorities(ring: Ring, lens: Lens, ids: Any) -> np.ndarray:
    if ring.priorities is None:
        raise ValueError("There are no priorities to read. Build the bank with prioritized=True.")
    with ring.lock:
        numbers = numbers_of(ring, lens, ids, 32)
        return ring.priorities.given(numbers.ravel()).reshape(numbers.shape)


def meta(ring: Ring, lens: Lens, ids: Any) -> list[dict[str, Any]]:
    with ring.lock:
        numbers = numbers_of(ring, lens, ids).ravel()
        lasts, places = np.unique(returns.to_end(ring, numbers, 1).lasts, return_inverse=True)
        texts = ring.metas.of(lasts)
    found = [metas.read_only({})] * len(lasts)
    for place, text in texts:
        found[place] = metas.read_only(metas.decoded(text))
    return [found[place] for place in places.tolist()]
