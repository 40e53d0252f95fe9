"""`Shard`: a learner's part of a shared bank."""

import pickle
import threading
from collections.abc import Callable
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from replaybank import _saved
from replaybank.adapters.ray.shared.feed import Feed
from replaybank.adapters.ray.shared.gate import Gate
from replaybank.adapters.ray.shared.link import Terms, seconds
from replaybank.bank.batches import Array
from replaybank.bank.keywords import Path
from replaybank.bank.owners import sharing
from replaybank.bank.view import View


class ShardPlan(NamedTuple):
    terms: Terms
    rank: int
    template: bytes  # a small empty bank
    capacity: int | None
    restore: Path | None
    timeout: float

    def build(self) -> tuple[sharing.Part, int]:
        """The part, and the transitions that have been sampled from it."""
        bank = pickle.loads(self.template).copy(capacity=self.capacity)
        if self.restore is None:
            return sharing.Part(bank), 0
        part, note = sharing.load(self.restore, bank)
        limit = self.terms.limit
        if note is not None and (rank := _saved.integer(note, "rank", 0, 1 << 31)) != self.rank:
            raise ValueError(
                f"{self.restore} is a snapshot of shard {rank}, so shard {self.rank} would hold its "
                f"transitions a second time. Give the file that shard {self.rank} saved."
            )
        if note is not None and note.get("limit") == [limit.samples_per_insert, limit.min_size]:
            return part, _saved.integer(note, "sampled", 0, 1 << 62)
        return part, max(round(limit.samples_due(part.inserted)), 0)  # Neither side begins with a debt.


class Shard(sharing.GatedView[Array]):
    """A `View` of a bank in the learner's own process, which a thread fills with its writers' chunks.

    Get one from `SharedBank.shard`, and pickle it to the learner. It takes its rank at its first use, and
    holds it until it is closed or dropped, or its process dies. Its ids are its own.

    The samplers and `batches` wait for the rate limit, and take `timeout=`. A sequence or an episode counts
    as a sample for each of its steps. Their weights allow for the shard's share of the transitions and of the
    priorities, so use them even without priorities. With several shards, `normalize="batch"` scales by the
    mean priority of them all, since no learner sees the others' batches. `view` and `split` give plain views,
    with no limit and with local weights.

    Example::

        from replaybank.adapters.ray import SharedBank

        env = gym.make("CartPole-v1")
        with SharedBank(replaybank.Bank.for_env(env, 1000)) as shared, shared.shard(0) as shard:
            with shared.writer() as writer:
                writer.add(env.reset()[0], 1, 1.0, env.step(1)[0], False, False)
            batch = shard.sample(32, timeout=60)
    """

    _plan: ShardPlan
    _opening: threading.Lock

    @classmethod
    def _planned(cls, plan: ShardPlan) -> "Shard":
        shard = cls()
        shard._plan = plan
        shard._timeout = plan.timeout
        shard._opening = threading.Lock()
        return shard

    @cached_property
    def _gate(self) -> Gate:
        with self._opening:
            if "_gate" not in vars(self):
                plan = self._plan
                vars(self)["_gate"] = Gate(Feed(plan.terms, plan.rank, plan.build))
        return vars(self)["_gate"]

    @property
    def rank(self) -> int:
        """Its place among the shards."""
        return self._plan.rank

    def on(self, device: Any) -> "Shard[Any]":
        """Make a shard of the same transitions and rate limit, whose batches are on a device.

        :param device: as in `Bank.on`
        :returns: the new shard
        """
        return self._moved_to(device)

    def save(self, path: Path) -> None:
        """Write a snapshot for `SharedBank.shard(rank, restore=path)`. `Bank.load` opens it too.

        :param path: the file to write or replace, on the learner's node
        :raises OSError: if it cannot be written
        """
        feed = self._gate.feed
        limit = self._plan.terms.limit
        note = {"rank": self.rank, "limit": [limit.samples_per_insert, limit.min_size]}
        feed.part.save(path, lambda: note | {"sampled": feed.sampled})

    def close(self) -> None:
        """Stop taking in chunks, and free its rank. It can still be saved.

        A sampler that would wait then raises `ConnectionError`. A `with` block calls this at its end.
        """
        if "_gate" in vars(self):
            self._gate.feed.stop()

    def __enter__(self) -> "Shard[Array]":
        len(self)  # It takes its rank.
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"of {len(self):,} transitions" if "_gate" in vars(self) else "not yet in use"
        return f"<Shard {self.rank}, {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if "_gate" in vars(self):
            raise TypeError(
                "A shard that is in use cannot be pickled: its transitions live in this process. Pickle it "
                "before its first use, or save it and restore it elsewhere."
            )
        return Shard._planned, (self._plan,)

    if TYPE_CHECKING:  # They take `timeout` too.
        sample: Callable[..., Any]
        sample_episodes: Callable[..., Any]
        sample_sequences: Callable[..., Any]
        sample_windows: Callable[..., Any]
        batches: Callable[..., Any]


def _with_timeout(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method, assigned=["__name__"])
    def sampler(self: Shard, *args: Any, timeout: float | None = None, **options: Any) -> Any:
        if timeout is not None:
            self = self._changed(_timeout=seconds("timeout", timeout))
        return method(self, *args, **options)

    sampler.__doc__ = f"It has the arguments and result of `Bank.{method.__name__}`, and `timeout`."
    return sampler


for _name in dir(View):
    if _name.startswith("sample") or _name == "batches":
        setattr(Shard, _name, _with_timeout(getattr(View, _name)))
