"""A learner's end of the line: a thread takes chunks into the bank, and exchanges counts with the hub."""

import atexit
import os
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from replaybank.adapters.ray.shared.hub import Report, Status
from replaybank.adapters.ray.shared.link import Link, Terms
from replaybank.adapters.ray.shared.weights import EVERYTHING, Pool, Scale
from replaybank.bank.chunk import Chunk
from replaybank.bank.owners.sharing import Part, Totals

_MOST_POOLS = 8
_REPORT_SECONDS = 0.2
_GATHER_SECONDS = 0.1  # Unless somebody waits, chunks gather for so long, to share the cost of a call.

_FEEDS: "weakref.WeakSet[Feed]" = weakref.WeakSet()


def stop_feeds(terms: Terms) -> None:
    """Those of this process, which must not be inside a call of Ray's when Ray shuts down."""
    for feed in list(_FEEDS):
        if feed.terms == terms:
            feed.stop()


class Feed:
    """:param build: gives the part and the transitions sampled from it so far, once the rank is taken"""

    def __init__(self, terms: Terms, rank: int, build: Callable[[], tuple[Part, int]]) -> None:
        self.terms = terms
        self.rank = rank
        self.process = os.getpid()
        self.waited = 0.0
        self.pools: deque[Pool] = deque(maxlen=_MOST_POOLS)  # that were drawn among lately
        self.waiting = 0  # samplers
        self.failure: BaseException | None = None  # why the thread has ended
        self.changed = threading.Condition()
        self.hurry = threading.Event()
        self._counting = threading.Lock()
        self._is_stopping = False
        self._taken = 0  # the inbox's count of messages, after those that the bank has
        self._owes_receipt = False
        self._is_awaited = False  # by a writer that flushes
        self._name = secrets.token_hex(16)
        self._link = Link(terms, rank)
        self._held = self._link.hold(self._name)
        try:
            node = self._link.ray().get_runtime_context().get_node_id()
            self._inbox = self._link.ask("claim", self._name, self._held, node)
            if self._inbox is None:
                raise ValueError(taken_twice(rank))
            self.part, self.sampled = build()
            self._take(0)
            self.report()
        except BaseException:
            self._leave()
            raise
        self._thread = threading.Thread(target=self._run, name="replaybank-shard", daemon=True)
        self._thread.start()
        _FEEDS.add(self)
        atexit.register(self.stop)

    def count(self, samples: int) -> None:
        with self._counting:
            self.sampled += samples

    def _room(self) -> float:
        return self.terms.limit.room(self.part.inserted, self.sampled)

    def _take(self, seconds: float) -> None:
        ray = self._link.ray()
        request = self._inbox.take.remote(self._name, self._taken, self._room(), seconds)
        try:
            self._taken, messages, self._is_awaited = ray.get(request)
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError):
            self._inbox = self._link.ask("inbox")
            self._taken = 0
            return
        for writer, _, _, data in messages:
            if data is None:
                self.part.end_recorder(writer)
            else:
                self.part.add_once(Chunk.from_bytes(data, max_bytes=len(data)))
        self._owes_receipt = bool(messages)

    def totals(self, pool: Pool) -> Totals:
        of_episodes, newest = pool
        return self.part.episode_totals(newest) if of_episodes else self.part.totals(newest)

    def report(self) -> None:
        own = {pool: self.totals(pool)[:] for pool in {EVERYTHING, *self.pools.copy()}}
        report = Report(own[EVERYTHING][0], self.part.inserted, self.sampled, self.waited, own)
        status: Status = self._link.ask("report", self._name, report)
        others = [
            each.totals for rank, each in enumerate(status.reports) if rank != self.rank and each.totals
        ]
        self.scale = Scale(own, others, {})
        self.status = status

    def _run(self) -> None:
        failure: BaseException = ConnectionError(
            "This shard or its SharedBank is closed, so no more steps come."
        )
        reported_at = time.monotonic()
        try:
            while not self._is_stopping:
                self.hurry.clear()
                has_room = self._room() > 0
                if has_room or self._owes_receipt or time.monotonic() - reported_at >= _REPORT_SECONDS:
                    self._take(_REPORT_SECONDS if has_room else 0)
                if time.monotonic() - reported_at >= _REPORT_SECONDS:
                    self.report()
                    reported_at = time.monotonic()
                with self.changed:
                    self.changed.notify_all()
                if not ((self.waiting and self._room() > 0) or (self._is_awaited and self._owes_receipt)):
                    self.hurry.wait(_GATHER_SECONDS)
            self.report()
        except Exception as error:
            failure = error
        finally:
            self._leave()
            with self.changed:
                self.failure = failure
                self.changed.notify_all()
            atexit.unregister(self.stop)

    def _leave(self) -> None:
        with suppress(ConnectionError):
            self._link.ask("leave", self._name, [])

    def stop_soon(self) -> None:
        """It takes no lock, so the garbage collector may call it."""
        self._is_stopping = True

    def stop(self) -> None:
        self.stop_soon()
        self._thread.join()


def taken_twice(rank: int) -> str:
    return (
        f"Shard {rank} is taken already, and each rank has one learner. Use another rank. To replace its "
        f"learner, end that one or close its shard, and call shared.shard({rank}, restore=path)."
    )
