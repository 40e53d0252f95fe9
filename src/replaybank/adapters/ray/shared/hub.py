"""The Ray actor that deals out writers, knows who is alive, places the inboxes and passes on the counts.

Ray tells of a death. Each writer and learner calls `hold`, which returns only when it leaves, and hands the
hub the reference to that result. The caller owns it, so awaiting it fails if the caller or its node dies.
"""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from replaybank.adapters.ray.connection import load_ray
from replaybank.adapters.ray.shared.inbox import Changes, Inbox, Message

RETRY_SECONDS = 0.1
_NEWS_SECONDS = 5.0  # for Ray's news of a death to get here, or a living learner's next report


class Report(NamedTuple):
    """From a learner."""

    held: int = 0
    inserted: int = 0
    sampled: int = 0
    waited: float = 0.0
    totals: Any = None  # as `weights.Reported`


class Peers(NamedTuple):
    """The writers of one shard, or its learner."""

    alive: int
    gone: int
    absent_for: float  # seconds since the last one went, or 0


class Status(NamedTuple):
    writers: Peers
    learner: Peers
    dealt: list[int]  # writers, to each shard
    reports: list[Report]


def start_actor(cls: type, node: str, *arguments: Any, **options: Any) -> Any:
    """It takes no CPU from the program's own actors, and dies with its maker."""
    ray = load_ray()
    # With soft=True, Ray would place an actor that needs no resources at random.
    place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    options["max_concurrency"] = 100_000  # Every writer has a call that is waiting.
    return ray.remote(num_cpus=0, scheduling_strategy=place, **options)(cls).remote(*arguments)


class _Rank:
    def __init__(self, node: str, room: float) -> None:
        self.node = node
        self.inbox = start_actor(Inbox, node, room, [])
        self.moving = asyncio.Lock()  # held while the inbox is checked or replaced
        self.dealt = 0
        self.unstarted: set[int] = set()  # the numbers of writers that were dealt and have not joined
        self.writers: set[str] = set()
        self.gone_writers: list[str] = []
        self.writer_left_at = 0.0
        self.writers_waited = 0.0
        self.learner: str | None = None
        self.gone_learners = 0
        self.learner_left_at = 0.0
        self.is_promised = False  # a shard was handed out, and has not been used yet
        self.report = Report()
        self.reports = 0


def _peers(alive: int, gone: int, left_at: float) -> Peers:
    return Peers(alive, gone, time.monotonic() - left_at if gone and not alive else 0.0)


class Hub:
    def __init__(self, n_shards: int, room: float) -> None:
        self._ray = load_ray()
        self._deaths = self._ray.exceptions.ActorDiedError, self._ray.exceptions.ActorUnschedulableError
        self._room = room
        self._node = self._ray.get_runtime_context().get_node_id()
        self._ranks = [_Rank(self._node, room) for _ in range(n_shards)]
        self._leaving: dict[str, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._changes = Changes()
        self._is_closed = False

    async def ready(self) -> None:
        await asyncio.gather(*(each.inbox.ping.remote() for each in self._ranks))

    async def hold(self, name: str) -> None:
        await self._leaving.setdefault(name, asyncio.Event()).wait()
        self._leaving.pop(name, None)

    async def release(self) -> None:
        """Before it is killed, so that Ray has no failed `hold` to log."""
        for event in self._leaving.values():
            event.set()
        self._is_closed = True
        if self._leaving:
            await asyncio.sleep(RETRY_SECONDS)  # for their answers to go out

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _watch(self, rank: int, name: str, held: Any) -> None:
        await self._quietly(held)
        if not self._is_closed:
            await self.leave(rank, name, [])

    async def _tell_inbox(self, rank: int, method: str, *arguments: Any) -> None:
        own = self._ranks[rank]
        async with own.moving:
            for node in (own.node if own.learner else self._node, self._node):
                with suppress(*self._deaths):
                    return await self._call(own.inbox, method, *arguments)
                self._replace_inbox(own, node, [])
            await self._call(own.inbox, method, *arguments)

    async def _call(self, inbox: Any, method: str, *arguments: Any) -> Any:
        """It is repeated until it gets through, or Ray finds the inbox dead."""
        while True:
            with suppress(self._ray.exceptions.ActorUnavailableError):
                return await getattr(inbox, method).remote(*arguments)
            await asyncio.sleep(RETRY_SECONDS)

    def _replace_inbox(self, own: _Rank, node: str, messages: list[Message]) -> None:
        """Its writers then send again what the old one had not admitted."""
        old = own.inbox
        own.node = node
        room = 0 if own.learner or own.gone_learners else self._room
        own.inbox = start_actor(Inbox, node, room, messages)
        self._ray.kill(old)
        # If its node is lost, the next call finds that out. Ray would log these errors if nobody read them.
        self._start(
            self._quietly(own.inbox.serve.remote(own.learner), own.inbox.end.remote(own.gone_writers, []))
        )

    async def _quietly(self, *references: Any) -> None:
        for reference in references:
            with suppress(self._ray.exceptions.RayError):
                await reference

    async def inbox(self, rank: int) -> Any:
        """One that has just answered."""
        await self._tell_inbox(rank, "ping")
        return self._ranks[rank].inbox

    async def deal(self) -> tuple[int, int]:
        """A new writer's rank and number. It goes where there are fewest, so it replaces one that died."""
        loads = [(len(each.unstarted) + len(each.writers), each.dealt) for each in self._ranks]
        rank = loads.index(min(loads))
        own = self._ranks[rank]
        own.dealt += 1
        own.unstarted.add(own.dealt)
        return rank, own.dealt

    async def join(self, rank: int, number: int, name: str, held: list[Any]) -> Any:
        self._ranks[rank].unstarted.discard(number)
        self._ranks[rank].writers.add(name)
        self._start(self._watch(rank, name, held[0]))
        return await self.inbox(rank)

    async def promise(self, rank: int, is_restore: bool) -> bool:
        """Whether a shard of this rank may be handed out."""
        own = self._ranks[rank]
        await self._changes.until(lambda: own.learner is None, _NEWS_SECONDS)
        if own.learner is not None or (own.is_promised and not is_restore):
            return False
        own.is_promised = True
        return True

    async def claim(self, rank: int, name: str, held: list[Any], node: str) -> Any:
        """The inbox, now on that node; or None if the rank has a learner."""
        own = self._ranks[rank]
        await self._changes.until(lambda: own.learner is None, _NEWS_SECONDS)
        self._start(self._watch(rank, name, held[0]))
        if own.learner not in (None, name):
            return None
        own.learner = name
        own.is_promised = False
        async with own.moving:
            if node != own.node:
                messages = []
                with suppress(*self._deaths):
                    messages = await self._call(own.inbox, "retire")
                self._replace_inbox(own, node, messages)
        await self._tell_inbox(rank, "end", own.gone_writers, [])  # A restored shard may not know of them.
        await self._tell_inbox(rank, "serve", own.learner)
        return own.inbox

    async def leave(self, rank: int, name: str, last_messages: list[Message]) -> None:
        own = self._ranks[rank]
        if name in own.writers:
            own.writers.remove(name)
            own.gone_writers.append(name)
            own.writer_left_at = time.monotonic()
            await self._tell_inbox(rank, "end", [name], last_messages)
        elif name == own.learner:
            own.learner = None
            own.gone_learners += 1
            own.learner_left_at = time.monotonic()
            self._changes.announce()
            await self._tell_inbox(rank, "serve", None)
        if name in self._leaving:
            self._leaving[name].set()

    async def status(self, rank: int, writer_waited: float = 0.0) -> Status:
        own = self._ranks[rank]
        own.writers_waited += writer_waited
        return Status(
            _peers(len(own.writers), len(own.gone_writers), own.writer_left_at),
            _peers(own.learner is not None, own.gone_learners, own.learner_left_at),
            [each.dealt for each in self._ranks],
            [each.report for each in self._ranks],
        )

    async def report(self, rank: int, name: str, report: Report) -> Status:
        own = self._ranks[rank]
        if name == own.learner:
            own.report = report
            own.reports += 1
            self._changes.announce()
        return await self.status(rank)

    async def counts(self) -> list[dict[str, Any]]:
        # A learner's next report may have been on its way already.
        due = [(each, each.reports + 2) for each in self._ranks]
        await self._changes.until(
            lambda: all(each.learner is None or each.reports >= reports for each, reports in due),
            _NEWS_SECONDS,
        )
        return [
            {
                "held": each.report.held,
                "inserted": each.report.inserted,
                "sampled": each.report.sampled,
                "writers_waited": each.writers_waited,
                "samplers_waited": each.report.waited,
            }
            for each in self._ranks
        ]
