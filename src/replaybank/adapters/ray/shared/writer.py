"""`Writer`: an actor's way into a shared bank."""

import os
import pickle
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from inspect import isfunction
from typing import TYPE_CHECKING, Any, NamedTuple

from replaybank.adapters.ray.shared.link import Terms, seconds
from replaybank.adapters.ray.shared.sender import Sender
from replaybank.bank.recorder import Recorder


class WriterPlan(NamedTuple):
    terms: Terms
    rank: int
    number: int  # among the writers of that rank
    recorder: bytes
    chunk_size: int  # in transitions
    timeout: float
    has_timeout_field: bool


class Writer:
    """Compresses an actor's steps where they are played, and sends them to one shard in chunks.

    Get one from `SharedBank.writer`. It has a `Recorder`'s ways in, each of which also takes `timeout=`,
    unless the bank has a field of that name. A call that raises `TimeoutError` or `ConnectionError` has
    recorded nothing, and can be repeated. It can be pickled, and each copy is a writer of its own.

    Example::

        from replaybank.adapters.ray import SharedBank

        env = gym.make("CartPole-v1")
        with SharedBank(replaybank.Bank.for_env(env, 1000)) as shared, shared.writer() as writer:
            obs, _ = env.reset()
            next_obs, reward, terminated, truncated, _ = env.step(1)
            writer.add(obs, 1, reward, next_obs, terminated, truncated)
    """

    _plan: WriterPlan
    _recorder: Recorder
    _sender: Sender | None  # from its first step on
    _is_closed: bool
    _lock: threading.RLock

    @classmethod
    def _of(cls, plan: WriterPlan) -> "Writer":
        writer = cls()
        writer._plan = plan
        writer._recorder = pickle.loads(plan.recorder)
        writer._sender = None
        writer._is_closed = False
        writer._lock = threading.RLock()
        return writer

    @property
    def rank(self) -> int:
        """The shard that it feeds."""
        return self._plan.rank

    def _connected(self) -> Sender:
        if self._is_closed:
            raise ValueError("This writer is closed. Get another from SharedBank.writer.")
        if self._sender is None:
            plan = self._plan
            self._sender = Sender(plan.terms, plan.rank, plan.number, self._recorder)
            self._abandon = weakref.finalize(self, self._sender.abandon)
            self._abandon.atexit = False  # Ray may be half shut down by then.
        elif self._sender.process != os.getpid():
            raise ValueError("Ray does not work in a forked process. Give each Ray task or actor a writer.")
        return self._sender

    def _seconds(self, timeout: float | None) -> float:
        return self._plan.timeout if timeout is None else seconds("timeout", timeout)

    def _record(self, method: Callable[..., None], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        plan = self._plan
        timeout = self._seconds(None if plan.has_timeout_field else options.pop("timeout", None))
        with self._lock:
            sender = self._connected()
            sender.await_first_turn(timeout)
            if len(self._recorder) >= plan.chunk_size:
                sender.send(timeout)
            method(self._recorder, *args, **options)
            if len(self._recorder) >= plan.chunk_size:
                with suppress(ConnectionError, TimeoutError):  # The step is recorded: the next call raises.
                    if sender.is_free():
                        sender.send(0)

    def flush(self, *, timeout: float | None = None) -> None:
        """Send the steps held, and wait until the shard has them. With no learner yet, they wait for one.

        :param timeout: the most seconds to wait; by default, the writer's
        :raises TimeoutError: if they pass. Nothing is lost, and the call can be repeated.
        :raises ConnectionError: if the learner is gone for longer than `patience`, or the bank is closed
        """
        with self._lock:
            self._connected().flush(self._seconds(timeout))

    def close(self, *, timeout: float | None = None) -> None:
        """Send the steps held, and end its episodes in progress, which count as truncated.

        It does not wait for the rate limit: its last chunk goes in when the limit allows. A `with` block
        calls this at its end.

        :param timeout: as in `flush`
        """
        with self._lock:
            if not self._is_closed:
                limit = self._seconds(timeout)
                sender = self._connected()
                self._is_closed = True
                self._abandon.detach()
                sender.close(limit)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        with suppress(*[ConnectionError, TimeoutError] * (kind is not None)):
            self.close()

    def __len__(self) -> int:
        return len(self._recorder)

    def __repr__(self) -> str:
        return f"<Writer to shard {self.rank}, with {len(self):,} steps to send>"

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self):
            raise ValueError(
                f"This writer holds {len(self):,} steps, which each copy would send again. Flush it first."
            )
        return Writer._of, (self._plan._replace(recorder=pickle.dumps(self._recorder)),)

    if TYPE_CHECKING:  # for the ways in

        def __getattr__(self, name: str) -> Callable[..., None]: ...


def _way_in(method: Callable[..., None]) -> Callable[..., None]:
    def record(self: Writer, /, *args: Any, **options: Any) -> None:
        self._record(method, args, options)

    record.__name__ = method.__name__
    record.__qualname__ = f"Writer.{method.__name__}"
    record.__doc__ = f"It has the arguments and errors of `Recorder.{method.__name__}`, and `timeout`."
    return record


for _name, _method in vars(Recorder).items():
    if isfunction(_method) and not _name.startswith("_") and _method is not Recorder.take:
        setattr(Writer, _name, _way_in(_method))
