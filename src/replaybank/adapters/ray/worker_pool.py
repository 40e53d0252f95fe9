"""Starts the actors, sends them requests, and returns their chunks in an order that timing cannot change.

A chunk is the return value of one request, so it arrives whole or not at all. Ray repeats a request whose
actor or node has died, and each reply is read once.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from replaybank.adapters.ray.actor import Actor, Job
from replaybank.adapters.ray.connection import load_ray
from replaybank.adapters.ray.wire import Parcel
from replaybank.envs.supervised import WorkerError

# For each worker: the chunk that it is collecting, and the next. It never gets further ahead than this.
CHUNKS_IN_FLIGHT = 2
_CLOSE_SECONDS = 5.0


class WorkerPool:
    def __init__(
        self, env_fn: Callable[..., Any], size: int, max_restarts: int, actor_options: Mapping[str, Any]
    ) -> None:
        self.ray = load_ray()
        self._max_restarts = max_restarts
        options = {
            # Tiny, so that the actors of a lost node fit on the others. With 0, Ray would place them at
            # random and not spread them.
            "num_cpus": 0.001,
            "scheduling_strategy": "SPREAD",
            "max_restarts": max_restarts,
            "max_task_retries": -1,  # Retries are also spent waiting for Ray to notice that a node is gone.
        }
        actor_class = self.ray.remote(Actor).options(**options | dict(actor_options))
        self.actors = [actor_class.remote(env_fn, index) for index in range(size)]

    def describe(self) -> list[Any]:
        with self._explained():
            return self.ray.get([actor.describe.remote() for actor in self.actors])

    def steps(
        self, job: Job, model: Any, firsts: range, weights: Callable[[], Any] = lambda: None
    ) -> Iterator[tuple[int, Parcel]]:
        """A worker's index and its chunk, for each start in `firsts`. The workers take turns."""
        pending: deque[tuple[int, Any]] = deque()
        with self._explained():
            for turn, first in enumerate(firsts):
                if len(pending) == CHUNKS_IN_FLIGHT * len(self.actors):
                    yield self._oldest(pending)
                index = turn % len(self.actors)
                length = min(firsts.step, firsts.stop - first)
                answer = self.actors[index].play_steps.remote(job, model, weights(), first, length)
                pending.append((index, answer))
            while pending:
                yield self._oldest(pending)

    def episodes(self, job: Job, model: Any, firsts: range, max_game_steps: int | None) -> Iterator[Parcel]:
        """A chunk for each start in `firsts`, in order. Lengths differ, so any idle worker is used."""

        def request(actor: Any, first: int) -> Any:
            count = min(firsts.step, firsts.stop - first)
            return actor.play_episodes.remote(job, model, first, count, max_game_steps)

        answers = self.ray.util.ActorPool(self.actors).map_unordered(request, firsts)
        early: dict[int, Parcel] = {}
        with self._explained():
            for first in firsts:
                while first not in early:
                    early.update([next(answers)])
                yield early.pop(first)

    def close(self) -> None:
        """Give the environments a moment to close, then end the actors whatever they are doing."""
        if not self.ray.is_initialized():
            return
        try:
            closing = [actor.close.options(max_task_retries=0).remote() for actor in self.actors]
            self.ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        finally:
            for actor in self.actors:
                self.ray.kill(actor)

    def _oldest(self, pending: deque[tuple[int, Any]]) -> tuple[int, Parcel]:
        index, answer = pending.popleft()
        return index, self.ray.get(answer)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        errors = self.ray.exceptions
        try:
            yield
        except errors.RayTaskError as error:
            raise WorkerError(f"A worker raised an exception:\n\n{error}") from None
        except errors.RayActorError as error:
            raise WorkerError(
                f"A worker could not start, or died more than max_restarts={self._max_restarts} times. "
                f"Ray says:\n\n{error}"
            ) from None
        except errors.RayError as error:
            raise WorkerError(f"Ray could not return a worker's result:\n\n{error}") from error
