"""The Ray actor in which one shard's chunks wait. It runs on the learner's node, once there is a learner.

A writer sends its next chunk only when the last has been admitted. So an inbox holds about `MOST_BYTES` of
admitted chunks, and at most two more for each writer. Any call may be repeated, and then changes nothing.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

MOST_BYTES = 8 << 20


class Message(NamedTuple):
    writer: str
    number: int  # among that writer's messages
    transitions: int
    chunk: bytes | None  # None says that the writer has gone


class Delivery(NamedTuple):
    end: int  # the count of the inbox's messages, after these
    messages: list[Message]
    is_awaited: bool  # a writer waits to hear that they were taken


class Changes:
    """Lets the tasks of one event loop wait for a condition."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        async def wait() -> None:
            while not condition():
                await self._event.wait()

        if not condition():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(wait(), seconds)


class Inbox:
    """:param room: the transitions that the rate limit lets in, until a learner says otherwise"""

    def __init__(self, room: float, messages: list[Message]) -> None:
        self._room = room
        self._bytes = 0
        self._admitted: deque[Message] = deque()
        self._waiting: deque[tuple[Message, asyncio.Event]] = deque()
        self._newest: dict[str, tuple[int, asyncio.Event]] = {}  # by writer: a number, and its admission
        self._gone: set[str] = set()
        self._learner: str | None = None
        self._taken = 0  # messages, in all
        self._awaited = 0  # a writer waits until so many have been taken
        self._is_retired = False
        self._changes = Changes()
        for message in messages:
            self._append(message)

    def _append(self, message: Message) -> asyncio.Event:
        newest = self._newest.get(message.writer)
        if message.chunk is not None and newest is not None and message.number <= newest[0]:
            return newest[1]
        admitted = asyncio.Event()
        self._newest[message.writer] = message.number, admitted
        self._waiting.append((message, admitted))
        self._admit()
        return admitted

    def _admit(self) -> None:
        while self._waiting and not self._is_retired:
            message, admitted = self._waiting[0]
            if message.transitions and (self._room <= 0 or self._bytes >= MOST_BYTES):
                break
            self._waiting.popleft()
            self._admitted.append(message)
            self._room -= message.transitions
            self._bytes += len(message.chunk or b"")
            admitted.set()
        self._changes.announce()

    async def put(self, message: Message) -> None:
        """Returns when it is admitted."""
        if message.writer not in self._gone:
            await self._append(message).wait()

    async def settle(self) -> None:
        """Wait until the learner, if there is one, has all that has been admitted."""
        end = self._awaited = self._taken + len(self._admitted)
        await self._changes.until(lambda: self._learner is None or self._taken >= end)

    async def end(self, writers: list[str], last_messages: list[Message]) -> None:
        for message in last_messages:
            self._append(message)
        for writer in writers:
            self._append(Message(writer, 0, 0, None))
            del self._newest[writer]
        self._gone.update(writers)

    async def ping(self) -> None:
        pass

    async def serve(self, learner: str | None) -> None:
        """What the last learner was given and did not confirm goes to the next."""
        self._learner = learner
        self._changes.announce()

    async def take(self, learner: str, confirmed: int, room: float, seconds: float) -> Delivery:
        """Forget the messages up to a `Delivery.end`, and give those after, waiting so long for any."""
        if learner != self._learner:
            return Delivery(confirmed, [], False)
        while self._taken < confirmed:
            self._bytes -= len(self._admitted.popleft().chunk or b"")
            self._taken += 1
        self._room = room - sum(message.transitions for message in self._admitted)
        self._admit()
        await self._changes.until(lambda: self._admitted, seconds)
        return Delivery(self._taken + len(self._admitted), list(self._admitted), self._awaited > self._taken)

    async def retire(self) -> list[Message]:
        """Admit no more, and give what another inbox is to begin with."""
        self._is_retired = True
        self._learner = None
        return [*self._admitted, *(message for message, _ in self._waiting)]
