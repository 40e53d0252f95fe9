"""Tianshou's `SubprocVectorEnv`, made to say which worker failed and why, and to leave no process behind."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import gymnasium as gym
from tianshou.env import SubprocVectorEnv

from replaybank.envs.supervised import EXIT_SECONDS, Failure, Link, prepare_to_fork, shut_down


class _Reporting(gym.Wrapper):
    """Sends an exception in place of the info, the one part of Tianshou's reply that may hold anything."""

    def __init__(self, env_fn: Callable[[], gym.Env]) -> None:
        super().__init__(env_fn())
        self._failure: Failure | None = None

    def reset(self, **kwargs: Any) -> Any:
        return self._attempt(partial(self.env.reset, **kwargs))

    def step(self, action: Any) -> Any:
        return self._attempt(partial(self.env.step, action))

    def _attempt(self, call: Callable[[], Any]) -> Any:
        # A failure is repeated, because the worker drops the reply of the reset that seeds it.
        if self._failure is None:
            try:
                return call()
            except Exception:
                self._failure = Failure(traceback.format_exc())
        return self.observation_space.sample(), self._failure


class _ReportedLink(Link):
    def recv(self) -> Any:
        reply = super().recv()
        if isinstance(reply, tuple) and reply and isinstance(reply[-1], Failure):
            self._fail(reply[-1])
        return reply


class SupervisedVectorEnv(SubprocVectorEnv):
    """A `SubprocVectorEnv` that raises `WorkerError`, with the worker's index and its traceback or signal."""

    def __init__(
        self, env_fns: Sequence[Callable[[], gym.Env]], share_memory: bool, context: Literal["fork"] | None
    ) -> None:
        reporting = [partial(_Reporting, env_fn) for env_fn in env_fns]
        prepare_to_fork()
        super().__init__(reporting, share_memory=share_memory, context=context)
        self._links: list[Link] = []
        worker: Any
        for worker in self.workers:
            worker.parent_remote = _ReportedLink(worker.parent_remote, worker.process, self._links)

    def close(self) -> None:
        shut_down(self._links, ("close", None), EXIT_SECONDS)
        self.is_closed = True
