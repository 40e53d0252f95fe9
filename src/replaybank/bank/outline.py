"""What the package's tools ask about a bank besides its members, as plain data."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaybank.bank.episode import Episode, Episodes
from replaybank.bank.readable import Readable, read_from
from replaybank.bank.ring import Ring
from replaybank.bank.scope import Lens
from replaybank.sampling import episodes
from replaybank.sampling.chain import DONE
from replaybank.schema.schema import Schema


class Facts(NamedTuple):
    schema: Schema
    ids: range
    is_prioritized: bool
    asked_threads: int | None
    memory: Counter[str]
    plain_bytes: int  # of the observations, as plain arrays with `schema.capacity` slots


class Outline(NamedTuple):
    """The transitions held, oldest first, without observations or fields; and its episodes, whole or not."""

    first_id: int
    rewards: np.ndarray
    actions: list[np.ndarray]  # each array of the space
    streams: np.ndarray  # the environment, or a higher number for a recorder's
    spans: episodes.Spans  # in positions, of which 0 is the oldest
    is_done: np.ndarray  # for each span, whether the environment ended it
    final_rewards: np.ndarray  # for each span, as `Episode.final_reward`
    played: np.ndarray  # the positions, span after span
    episodes: Sequence[Episode]  # the spans


def facts(bank: Readable) -> Facts:
    def read(ring: Ring, lens: Lens) -> Facts:
        with ring.lock:
            ids = range(ring.base + ring.oldest, ring.base + ring.count)
        plain_bytes = 2 * ring.schema.capacity * ring.observation.nbytes
        return Facts(ring.schema, ids, ring.is_prioritized, ring.asked_threads, ring.memory(), plain_bytes)

    return read_from(bank, read)


def outline(bank: Readable, *, as_stored: bool = False) -> Outline:
    """With `as_stored`, `actions` are in the schema's `action_scale`."""

    def read(ring: Ring, lens: Lens) -> Outline:
        with ring.lock:
            capacity = ring.schema.capacity
            numbers, spans = np.arange(ring.oldest, ring.count), episodes.spans(ring)
            inside = lens.scope.has(ring, spans.firsts + ring.base)
            spans = episodes.Spans(*(each[inside] for each in spans))
            columns = ring.columns if as_stored else ring.given_columns()
            rewards, *actions = (
                each.take(numbers, numbers % capacity) for each in columns[: ring.action_columns.stop]
            )
            return Outline(
                ring.base + ring.oldest,
                rewards,
                actions,
                ring.boundaries.streams(ring.oldest, ring.count),
                spans._replace(firsts=spans.firsts - ring.oldest, lasts=spans.lasts - ring.oldest),
                ring.boundaries.marks[spans.lasts % capacity] & DONE != 0,
                ring.boundaries.final_rewards_of(spans.lasts),
                episodes.transitions(ring, spans.firsts, spans.lengths) - ring.oldest,
                Episodes(ring, spans.firsts + ring.base, spans.lengths),
            )

    return read_from(bank, read)
