"""All that the rest of the package may ask of a bank besides its public members."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replaybank import _saved
from replaybank.bank.bank import Bank
from replaybank.bank.chunk import Chunk, ChunkContents
from replaybank.bank.episode import Episode, Episodes
from replaybank.bank.making import adopting, copying
from replaybank.bank.owners import filling
from replaybank.bank.owners.rows import Rows
from replaybank.bank.reading.origin import Origin
from replaybank.bank.reading.readable import Readable
from replaybank.bank.recorder import Recorder
from replaybank.bank.ring import Ring
from replaybank.bank.scope import Lens, Picked
from replaybank.bank.view import View
from replaybank.bank.writing.target import Steps
from replaybank.sampling import episodes
from replaybank.sampling.chain import DONE, TERMINATED
from replaybank.schema.schema import Schema
from replaybank.storage.circular import runs

T = TypeVar("T")


class Summary(NamedTuple):
    schema: Schema
    ids: range
    alpha: float | None  # None without priorities
    gamma: float
    asked_threads: int | None
    action_scale: str  # that of the stored actions
    one_array: bool
    owner_options: dict[str, Any]
    memory: Counter[str]
    plain_bytes: int  # of the observations, as plain arrays with `schema.capacity` slots
    dead_ends: int  # last steps that did not terminate, and have no next observation
    own_discounts: int  # steps that did not terminate, and whose discount is not 1

    @property
    def is_prioritized(self) -> bool:
        return self.alpha is not None


class StepList(NamedTuple):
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


def _count_own_discounts(ring: Ring) -> int:
    if not ring.schema.has_discounts:
        return 0
    count = 0
    with ring.lock:
        capacity = ring.schema.capacity
        for numbers in runs(ring.oldest, ring.count, ring.reward_bytes, capacity):
            slots = numbers % capacity
            differs = (ring.discounts.take(numbers, slots) != 1).reshape(len(numbers), -1).any(axis=1)
            count += int(np.count_nonzero(differs & (ring.index.flags[slots] & TERMINATED == 0)))
    return count


def _summary(ring: Ring) -> Summary:
    with ring.lock:
        ids = range(ring.base + ring.oldest, ring.base + ring.count)
    return Summary(
        ring.schema,
        ids,
        None if ring.priorities is None else ring.priorities.alpha,
        ring.gamma,
        ring.asked_threads,
        ring.action_scale,
        ring.one_array,
        dict(ring.owner_options),
        ring.memory(),
        2 * ring.schema.capacity * ring.observation.nbytes,
        copying.count_dead_ends(ring),
        _count_own_discounts(ring),
    )


class Internals:
    """Of a `Bank` or a `View`. It gives plain data and public classes, and never the ring."""

    def __init__(self, readable: Readable) -> None:
        self._readable = Readable._checked(readable)
        self.bank: Any = readable._bank if isinstance(readable, View) else readable

    @staticmethod
    def new_bank(fill: Callable[[Bank], None], schema: Schema, **options: Any) -> Bank:
        """One that `fill` has added to. If that fails, no bank is left on disk."""
        bank = Bank.__new__(Bank)
        return bank._build(schema, lambda ring: fill(bank), **options)

    @staticmethod
    def restored_bank(state: _saved.State) -> Bank:
        return Bank._over(adopting.own_ring(state))

    @staticmethod
    def new_recorder(schema: Schema) -> Recorder:
        """For a bank in memory with no priorities, which need not be in this process."""
        return Recorder._of(schema, is_prioritized=False, on_disk=False, threads=1)

    @staticmethod
    def contents(chunk: Chunk) -> ChunkContents:
        return chunk._contents

    def on_host(self) -> Readable:
        """The same transitions, as NumPy arrays. Those of a view of some ids are copied, to make episodes."""
        readable = self._readable
        if isinstance(readable._lens.scope, Picked):
            return self.bank._copy(readable._lens, {})
        return View._of(self.bank, Lens(readable._lens.scope)) if isinstance(readable, View) else readable

    def reader(self) -> Bank:
        """A read-only bank over the same folder. It pickles as its path, and is never another bank's."""
        return self.bank._reader()

    def origin(self, newest: int) -> Origin | None:
        return Origin.of(self._readable._ring, newest)

    def check_origin(self, origin: Origin) -> None:
        origin.check(self._readable._ring)

    def summary(self) -> Summary:
        return _summary(self._readable._ring)

    def step_list(self, *, as_stored: bool = False) -> StepList:
        """With `as_stored`, `actions` are in the summary's `action_scale`."""
        if isinstance(self._readable._lens.scope, Picked):
            return Internals(self.on_host()).step_list(as_stored=as_stored)

        def read(ring: Ring, lens: Lens) -> StepList:
            with ring.lock:
                capacity = ring.schema.capacity
                numbers = np.arange(ring.oldest, ring.count)
                spans = episodes.spans(ring)
                inside = lens.scope.has(ring, spans.firsts + ring.base)
                spans = episodes.Spans(*(each[inside] for each in spans))
                columns = ring.columns if as_stored else ring.given_columns()
                rewards, *actions = (
                    each.take(numbers, numbers % capacity) for each in columns[: ring.action_columns.stop]
                )
                return StepList(
                    ring.base + ring.oldest,
                    rewards,
                    actions,
                    ring.index.streams(ring.oldest, ring.count),
                    spans._replace(firsts=spans.firsts - ring.oldest, lasts=spans.lasts - ring.oldest),
                    ring.index.flags[spans.lasts % capacity] & DONE != 0,
                    ring.index.final_rewards_of(spans.lasts),
                    episodes.transitions(ring, spans.firsts, spans.lengths) - ring.oldest,
                    Episodes(ring, spans.firsts + ring.base, spans.lengths),
                )

        return self._readable._read(read)

    def copy_to_rows(self, prepare: Callable[[Summary], tuple[T, Rows, Callable[[Steps], Steps]]]) -> T:
        """`prepare` gives the result, its empty rows, and the function that converts steps for those."""

        def read(ring: Ring, lens: Lens) -> T:
            result, rows, convert = prepare(_summary(ring))
            filling.fill(rows, ring, convert)
            return result

        readable = self._readable
        return (readable.copy() if isinstance(readable, View) else readable)._read(read)
