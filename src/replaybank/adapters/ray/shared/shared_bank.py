"""`SharedBank`: one bank, shared out among learners on a Ray cluster."""

import os
import pickle
import secrets
from contextlib import ExitStack, suppress
from typing import Any

from gymnasium.vector import AutoresetMode

from replaybank._arguments import whole_number
from replaybank.adapters.ray.connection import CONNECTION, load_ray
from replaybank.adapters.ray.shared.feed import stop_feeds, taken_twice
from replaybank.adapters.ray.shared.hub import Hub, start_actor
from replaybank.adapters.ray.shared.link import NAMESPACE, Terms, answer, seconds
from replaybank.adapters.ray.shared.rate_limit import RateLimit
from replaybank.adapters.ray.shared.shard import Shard, ShardPlan
from replaybank.adapters.ray.shared.writer import Writer, WriterPlan
from replaybank.bank.bank import Bank
from replaybank.bank.keywords import Path
from replaybank.bank.owners import sharing

_MOST_SHARDS = 1024


def _check_template(bank: Any) -> None:
    if not isinstance(bank, Bank):
        raise TypeError(f"Expected an empty Bank, not a {type(bank).__name__}. Bank.for_env makes one.")
    if len(bank):
        raise ValueError(
            f"The bank must be empty, since it only gives the spaces and options, but it holds {len(bank):,} "
            "transitions. Pass a new one, and add those through a writer."
        )
    if bank.directory is not None:
        raise ValueError(
            "Shards are kept in their learners' memory, so the bank cannot have a directory. Leave it out, "
            "and call each shard's save()."
        )


def _capacities(capacity: int | None, n_shards: int, min_size: int) -> list[int | None]:
    if capacity is None:
        return [None] * n_shards
    each, extra = divmod(capacity, n_shards)
    if each < min_size:
        raise ValueError(
            f"A capacity of {capacity:,} leaves each of {n_shards} shards {each:,} transitions, so none "
            f"could reach min_size={min_size:,}. Raise the capacity, or lower min_size."
        )
    return [each + (rank < extra) for rank in range(n_shards)]


class SharedBank:
    """One bank for many actors and learners on Ray. Each learner holds a shard, and samples it locally.

    Only compressed chunks travel. Keep it open while its writers and shards are used.

    :param bank: an empty `Bank`, which gives the spaces, fields and options. Its capacity is shared out.
    :param n_shards: the number of learners
    :param samples_per_insert: keep each shard's sampled transitions at this ratio to those inserted after the
        first `min_size`. Whichever side is ahead waits.
    :param min_size: a shard's samplers wait until it holds this many transitions
    :param tolerance: how many samples either side may be ahead. By default it is the samples due for a tenth
        of `min_size` or for 256 transitions, whichever is more, and at least 256.
    :param address: of a Ray cluster, as in `Workers`. By default it uses this process's Ray, or starts a
        private one that reaches nothing outside this machine.
    :param patience: the seconds that a call waits for a dead learner, or the last of a shard's writers, to be
        replaced. One that has yet to start gets ten times as long. Then it raises `ConnectionError`.
    :raises ValueError: if the bank is not empty or is on disk, the tolerance would deadlock, or an argument
        is out of range

    Example::

        env = gym.make("CartPole-v1")
        shared = SharedBank(replaybank.Bank.for_env(env, 100_000), samples_per_insert=8)
    """

    def __init__(
        self,
        bank: Bank,
        *,
        n_shards: int = 1,
        samples_per_insert: float | None = None,
        min_size: int = 1,
        tolerance: float | None = None,
        address: str | None = None,
        patience: float | None = 60.0,
    ) -> None:
        _check_template(bank)
        self.n_shards = whole_number("n_shards", n_shards, 1, _MOST_SHARDS)
        limit = RateLimit.checked(samples_per_insert, min_size, tolerance)
        self._capacities = _capacities(bank.capacity, self.n_shards, limit.min_size)
        self._terms = Terms(f"shared-bank-{secrets.token_hex(8)}", limit, seconds("patience", patience))
        self._bank = bank.copy(capacity=bank.n_envs or 1)
        # Each copy draws its own, as the bank's seed decides.
        self._templates = [pickle.dumps(self._bank.copy(capacity=1, n_envs=None)) for _ in self._capacities]
        self._hub: Any = None
        self._undo = ExitStack()
        try:
            self._undo.enter_context(CONNECTION.use(address))
            node = load_ray().get_runtime_context().get_node_id()
            named = {"name": self._terms.hub_name, "namespace": NAMESPACE}
            self._hub = start_actor(Hub, node, self.n_shards, limit.room(0, 0), **named)
            self._ask("ready")
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._hub is None:
            raise ValueError("This SharedBank is closed. Make another.")
        return answer(lambda: getattr(self._hub, method).remote(*arguments))

    def writer(
        self,
        *,
        n_envs: int | None = None,
        autoreset: str | AutoresetMode | None = None,
        chunk_length: int = 256,
        timeout: float | None = None,
    ) -> Writer:
        """Make a `Writer` for one actor. It feeds the shard that has the fewest.

        :param n_envs: as in `Bank.recorder`
        :param autoreset: as in `Bank.recorder`
        :param chunk_length: it sends a chunk once it holds this many steps for each environment
        :param timeout: the most seconds that one of its calls waits, unless that call gives its own
        :returns: the writer
        :raises ValueError: if an argument is out of range

        Example::

            with shared.writer() as writer:
                writer.add(env.reset()[0], 1, 1.0, env.step(1)[0], False, False)
        """
        recorder = pickle.dumps(self._bank.recorder(n_envs=n_envs, autoreset=autoreset))
        size = whole_number("chunk_length", chunk_length) * int(n_envs or 1)
        limit = seconds("timeout", timeout)
        rank, number = self._ask("deal")
        has_field = "timeout" in self._bank.fields
        return Writer._of(WriterPlan(self._terms, rank, number, recorder, size, limit, has_field))

    def shard(self, rank: int, *, restore: Path | None = None, timeout: float | None = None) -> Shard:
        """Make the `Shard` for one learner.

        :param rank: from 0 to `n_shards - 1`
        :param restore: go on from this file of that shard's `save`, which the learner's node must have
        :param timeout: the most seconds that one of its samplers waits, unless that call gives its own
        :returns: the shard
        :raises ValueError: if the rank is out of range or taken, or the snapshot is of other spaces

        Example::

            shard = shared.shard(0)
            batch = shard.sample(32)
        """
        rank = whole_number("rank", rank, 0, self.n_shards - 1)
        limit = seconds("timeout", timeout)
        if restore is not None and os.path.isfile(os.path.expanduser(restore)):
            restore = os.path.abspath(os.path.expanduser(restore))
            sharing.check_header(restore, self._bank)
        if not self._ask("promise", rank, restore is not None):
            raise ValueError(taken_twice(rank))
        plan = ShardPlan(self._terms, rank, self._templates[rank], self._capacities[rank], restore, limit)
        return Shard._planned(plan)

    def counts(self) -> list[dict[str, Any]]:
        """Ask the learners for their counts, which takes up to half a second.

        :returns: a dict for each shard: the transitions `held`, `inserted` and `sampled`, and the seconds
            that its `writers_waited` in all and its `samplers_waited`. A writer reports after each second of
            waiting, and when it flushes. A shard with no learner has its last counts.

        Example::

            assert shared.counts()[0]["sampled"] == 32
        """
        return self._ask("counts")

    def close(self) -> None:
        """End its Ray actors, and a private Ray with all that runs on it. A `with` block calls this.

        Example::

            shared.close()
        """
        hub = self._hub
        self._hub = None
        with self._undo:
            stop_feeds(self._terms)
            if hub is not None and load_ray().is_initialized():
                self._undo.callback(load_ray().kill, hub)
                with suppress(ConnectionError):
                    answer(hub.release.remote)

    def __enter__(self) -> "SharedBank":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A SharedBank cannot be pickled. Send shared.writer() or shared.shard(rank).")
