"""A writer's end of the line to its shard. One chunk is on its way at a time, so they arrive in order."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from replaybank.adapters.ray.shared.hub import Status
from replaybank.adapters.ray.shared.inbox import MOST_BYTES, Message
from replaybank.adapters.ray.shared.link import Link, Terms
from replaybank.bank.internals import Internals
from replaybank.bank.recorder import Recorder

_CHECK_SECONDS = 1.0  # between looks at the learner, during a wait


class Sender:
    def __init__(self, terms: Terms, rank: int, number: int, recorder: Recorder) -> None:
        self.process = os.getpid()
        self._terms = terms
        self._recorder = recorder
        self._name = Internals.contents(recorder.take()).recorder
        self._link = Link(terms, rank)
        self._held = self._link.hold(self._name)
        self._inbox = self._link.ask("join", number, self._name, self._held)
        self._unconfirmed: Message | None = None
        self._receipt: Any = None
        self._waited = 0.0  # that the hub has not been told of
        self._messages = 0
        self._has_had_turn = False

    def _next_message(self) -> Message:
        chunk = self._recorder.take()
        self._messages += 1
        return Message(self._name, self._messages, len(chunk), chunk.to_bytes())

    def _put(self) -> Any:
        self._link.ray()
        return self._inbox.put.remote(self._unconfirmed)

    def await_first_turn(self, timeout: float) -> None:
        """A writer leaves without waiting, so for the inbox to be bounded, a new one must wait."""
        if not self._has_had_turn:
            if self._unconfirmed is None:
                self.send(0)
            self._await_receipt(timeout)
            self._has_had_turn = True

    def is_free(self) -> bool:
        if self._receipt is not None and self._link.ray().wait([self._receipt], timeout=0)[0]:
            self._await_receipt(0)
        return self._unconfirmed is None

    def send(self, timeout: float) -> None:
        """Wait until the last chunk has been admitted, and then send the recorder's steps."""
        self._await_receipt(timeout)
        self._link.ray()
        self._unconfirmed = self._next_message()
        self._receipt = self._put()

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self.send(timeout)
        self._await_receipt(deadline - time.monotonic())
        self.settle(deadline - time.monotonic())
        self._report()

    def settle(self, timeout: float) -> None:
        """Wait for the learner to take in what has been admitted."""

        def request() -> Any:
            self._link.ray()
            return self._inbox.settle.remote()

        self._await(request(), request, timeout)

    def _await_receipt(self, timeout: float) -> None:
        def again() -> Any:
            self._receipt = self._put()
            return self._receipt

        if self._unconfirmed is not None:
            self._await(self._receipt or again(), again, timeout)
            self._unconfirmed = self._receipt = None

    def _await(self, reference: Any, again: Callable[[], Any], timeout: float) -> None:
        start = time.monotonic()
        while True:
            ray = self._link.ray()
            before = time.monotonic()
            try:
                try:
                    ray.get(reference, timeout=min(max(start + timeout - before, 0), _CHECK_SECONDS))
                finally:
                    self._waited += time.monotonic() - before
            except ray.exceptions.RayActorError:  # The inbox has moved, or its node is lost.
                self._inbox = self._link.ask("inbox")
                reference = again()
            except ray.exceptions.GetTimeoutError:
                self._check(self._report(), time.monotonic() - start, timeout)
            else:
                if self._waited >= _CHECK_SECONDS:
                    self._report()
                return

    def _report(self) -> Status:
        waited = self._waited
        self._waited = 0.0
        return self._link.ask("status", waited)

    def _check(self, status: Status, waited: float, timeout: float) -> None:
        has_run_out = self._terms.has_run_out(status.learner, waited)
        if waited < timeout and not has_run_out:
            return
        rank = self._link.rank
        limit = self._terms.limit
        report = status.reports[rank]
        if status.learner.alive and limit.samples_per_insert is not None:
            cause = (
                f"which has sampled {report.sampled:,} transitions of the "
                f"{max(limit.samples_due(report.inserted), 0):,.0f} that samples_per_insert asks for"
            )
        elif status.learner.alive:
            cause = f"which is not taking chunks in; up to {MOST_BYTES >> 20} MiB wait for it"
        elif status.learner.gone:
            cause = f"which has died or closed it. Start another on shared.shard({rank}, restore=path)"
        else:
            cause = (
                f"which has not started. Give shared.shard({rank}) to one, and leave Ray a CPU to run it on"
            )
        text = f"A writer has waited {waited:.1f} s for the learner of shard {rank}, {cause}."
        raise (ConnectionError if has_run_out else TimeoutError)(
            f"{text} The writer keeps its steps."
        ) from None

    def _last_messages(self) -> list[Message]:
        return [*filter(None, [self._unconfirmed]), self._next_message()]

    def close(self, timeout: float) -> None:
        self._link.ask("leave", self._name, self._last_messages())
        self.settle(timeout)
        self._report()

    def abandon(self) -> None:
        """Send what is left, and wait for nothing."""
        if os.getpid() == self.process:
            with suppress(ConnectionError):
                self._link.tell("leave", self._name, self._last_messages())
