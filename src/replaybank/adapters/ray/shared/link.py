"""How a writer or a learner reaches the hub, and how long it waits."""

import math
import time
from collections.abc import Callable
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

from replaybank._arguments import NotANumberError
from replaybank.adapters.ray.connection import load_ray
from replaybank.adapters.ray.shared.hub import RETRY_SECONDS, Peers
from replaybank.adapters.ray.shared.rate_limit import RateLimit

NAMESPACE = "replaybank"
_STARTING = 10  # A peer that has not started yet gets so many times the patience.
_CLOSED = "The SharedBank is closed, or the process that made it has ended. Keep it open while it is used."


def seconds(name: str, value: Any) -> float:
    """None stands for no limit."""
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, Real):
        raise NotANumberError(f"{name} must be a number of seconds or None, not {value!r}.")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be at least 0 seconds, not {value!r}.")
    return float(value)


def running_ray() -> ModuleType:
    """Call this before each use of Ray, which would otherwise start a new one with its own defaults."""
    ray = load_ray()
    if not ray.is_initialized():
        raise ConnectionError(
            "This process is not connected to Ray: the SharedBank is closed, or it is on a cluster that this "
            "process has not joined. Use writers and shards in Ray's tasks and actors, or after ray.init."
        )
    return ray


class Terms(NamedTuple):
    """What every writer and shard of one shared bank is told."""

    hub_name: str
    limit: RateLimit
    patience: float

    def has_run_out(self, peers: Peers, waited: float) -> bool:
        """Whether a call that has waited so long is to give up on these."""
        if peers.gone:
            return not peers.alive and min(peers.absent_for, waited) >= self.patience
        return not peers.alive and waited >= _STARTING * self.patience


class Link:
    def __init__(self, terms: Terms, rank: int) -> None:
        self.rank = rank
        self._session = running_ray().get_runtime_context().get_worker_id()
        try:
            self._hub = running_ray().get_actor(terms.hub_name, NAMESPACE)
        except ValueError:
            raise ConnectionError(_CLOSED) from None

    def ray(self) -> ModuleType:
        """As `running_ray`. A handle must not be used on a later Ray either."""
        ray = running_ray()
        if ray.get_runtime_context().get_worker_id() != self._session:
            raise ConnectionError(_CLOSED)
        return ray

    def hold(self, name: str) -> list[Any]:
        """For `join` and `claim`. In a list, Ray passes the reference on and does not wait for its value."""
        self.ray()
        return [self._hub.hold.options(max_task_retries=-1).remote(name)]  # A passing fault is no death.

    def tell(self, method: str, *arguments: Any) -> Any:
        self.ray()
        return getattr(self._hub, method).remote(self.rank, *arguments)

    def ask(self, method: str, *arguments: Any) -> Any:
        return answer(lambda: self.tell(method, *arguments))


def answer(request: Callable[[], Any]) -> Any:
    """Of the hub. The request is repeated until it gets through, or Ray finds the hub dead."""
    while True:
        ray = running_ray()
        try:
            return ray.get(request())
        except ray.exceptions.ActorUnavailableError:
            time.sleep(RETRY_SECONDS)
        except ray.exceptions.RayActorError:
            raise ConnectionError(_CLOSED) from None
