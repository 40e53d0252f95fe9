"""A `SubprocVecEnv` that reports which worker failed and why, and leaves no process behind."""

import gc
import multiprocessing
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper, VecEnvIndices
from stable_baselines3.common.vec_env.patch_gym import _patch_env
from stable_baselines3.common.vec_env.subproc_vec_env import _worker

from replaybank.envs.copying import step_keeping_last

__all__ = ["SupervisedVecEnv", "WorkerError"]

POLL_SECONDS = 0.5
EXIT_SECONDS = 3.0
_CHECK_GUARD = 'check that the script builds its environments under `if __name__ == "__main__":`.'


class WorkerError(RuntimeError):
    """A worker raised an exception or died. The message has its traceback or signal, if there is one.

    Example::

        try:
            SupervisedVecEnv([lambda: gymnasium.make("Missing-v0")])
        except WorkerError as error:
            print(error)  # with the worker's traceback
    """


class Failure(NamedTuple):
    """A worker's last message, sent instead of its reply."""

    traceback: str


def describe_failure(index: int, process: BaseProcess, failure: Failure | None = None) -> str:
    """Say why a worker has stopped replying."""
    if failure is not None:
        return f"Worker {index} raised an exception:\n\n{failure.traceback}"
    process.join(EXIT_SECONDS)
    code = process.exitcode
    if code is not None and code < 0:
        name = {int(known): known.name for known in signal.Signals}.get(-code, f"signal {-code}")
        return f"Worker {index} was killed by {name}."
    return f"Worker {index} exited with code {code}. If that was at start-up, {_CHECK_GUARD}"


def stop_processes(processes: Sequence[BaseProcess], grace_seconds: float) -> None:
    """Give the processes `grace_seconds` in all to end, and kill those that do not."""
    deadline = time.monotonic() + grace_seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def prepare_to_fork() -> None:
    """A forked worker can crash if it frees what was dropped here and has threads, as an EnvPool pool has."""
    gc.collect()


def _build(env_fn: Callable[[], gym.Env]) -> gym.Env:
    env = _patch_env(env_fn())
    # Not a wrapper, which would receive what `set_attr` means for the environment.
    vars(env)["step"] = partial(step_keeping_last, env.step)
    return env


def _serve(remote: Connection, parent_remote: Connection, pickled_env_fn: bytes) -> None:
    try:
        # Unpickled here, so that a module which the worker cannot import is reported like any other failure.
        env_fn = pickle.loads(pickled_env_fn).var
        _worker(remote, parent_remote, CloudpickleWrapper(partial(_build, env_fn)))
    except Exception:
        with suppress(OSError):
            remote.send(Failure(traceback.format_exc()))


class Link:
    """The parent's end of a worker's pipe, which raises `WorkerError` if any worker of the vector fails.

    `links` is the vector's list of links, which this one joins. A failure stops all their processes: the
    other workers' answers are still in their pipes, so the vector could not be used again.
    """

    def __init__(self, pipe: Connection, process: BaseProcess, links: list["Link"]) -> None:
        self.pipe = pipe
        self.process = process
        self.links = links
        self.index = len(links)
        links.append(self)

    def send(self, message: Any) -> None:
        if self.pipe.closed:
            raise WorkerError("This vector is closed and its workers are gone. Build a new one.")
        try:
            self.pipe.send(message)
        except OSError:
            self._fail()

    def recv(self) -> Any:
        try:
            # On Windows, `poll` itself raises once the other end has closed.
            while not self.pipe.poll(POLL_SECONDS):
                for link in self.links:
                    if not link.process.is_alive():
                        link._fail()
            message = self.pipe.recv()
        except (EOFError, OSError):
            self._fail()
        if isinstance(message, Failure):
            self._fail(message)
        return message

    def fileno(self) -> int:
        return self.pipe.fileno()

    def close(self) -> None:
        self.pipe.close()

    def _fail(self, failure: Failure | None = None) -> NoReturn:
        with suppress(EOFError, OSError):
            while failure is None and self.pipe.poll():
                if isinstance(message := self.pipe.recv(), Failure):
                    failure = message
        description = describe_failure(self.index, self.process, failure)
        shut_down(self.links, ("close", None), EXIT_SECONDS)
        raise WorkerError(description) from None


def shut_down(links: Sequence[Link], close_message: Any, grace_seconds: float) -> None:
    """Ask every worker to close its environment, and kill those that do not exit in time."""
    for link in links:
        with suppress(OSError):
            link.pipe.send(close_message)
    deadline = time.monotonic() + grace_seconds
    for link in links:
        # A worker cannot read the message until its last reply has been taken off the pipe.
        with suppress(EOFError, OSError):
            while link.pipe.poll(max(deadline - time.monotonic(), 0)):
                link.pipe.recv_bytes()
        link.close()
    stop_processes([link.process for link in links], deadline - time.monotonic())


class SupervisedVecEnv(SubprocVecEnv):
    """A `SubprocVecEnv` that stops all its workers and raises `WorkerError` when one of them fails.

    :param env_fns: A function for each worker, which builds its environment.
    :param start_method: A `multiprocessing` start method. The default is `"forkserver"` where it exists.
    :raises WorkerError: If a worker cannot start or build its environment.

    Example::

        env = make_vec_env("CartPole-v1", 2, vec_env_cls=SupervisedVecEnv)
        env.close()
    """

    # Closing an environment may be real work, such as writing a video.
    close_seconds = 30.0

    def __init__(self, env_fns: list[Callable[[], gym.Env]], start_method: str | None = None) -> None:
        # SB3's constructor cannot be given another worker function, so the processes are started here.
        if start_method is None:
            methods = multiprocessing.get_all_start_methods()
            start_method = "forkserver" if "forkserver" in methods else "spawn"
        context: Any = multiprocessing.get_context(start_method)
        if start_method == "forkserver":
            # The workers then share one import of PyTorch, which costs seconds and hundreds of megabytes.
            context.set_forkserver_preload(["__main__", __name__])
        elif start_method == "fork":
            prepare_to_fork()
        self.waiting = self.closed = False
        self.remotes: Any = []
        self.processes = []
        try:
            for env_fn in env_fns:
                ours, theirs = context.Pipe()
                arguments = (theirs, ours, pickle.dumps(CloudpickleWrapper(env_fn)))
                process = context.Process(target=_serve, args=arguments, daemon=True)
                try:
                    process.start()
                except (EOFError, ConnectionError) as error:
                    # From Python 3.14 the fork server imports the main script, and dies if that fails.
                    raise WorkerError(
                        f"Worker {len(self.processes)} could not start: the process that launches it exited. "
                        f"Read any error printed above, and {_CHECK_GUARD}"
                    ) from error
                finally:
                    theirs.close()
                self.processes.append(process)
                Link(ours, process, self.remotes)
            self.remotes[0].send(("get_spaces", None))
            VecEnv.__init__(self, len(env_fns), *self.remotes[0].recv())
        except BaseException:
            shut_down(self.remotes, ("close", None), 0)
            raise

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        # An unknown name kills SB3's worker, whereas `DummyVecEnv` raises an error that callers catch.
        indices = list(self._get_indices(indices))
        if not all(self.env_method("has_wrapper_attr", attr_name, indices=indices)):
            raise AttributeError(f"The environment has no attribute {attr_name!r}.")
        return super().get_attr(attr_name, indices)

    def close(self) -> None:
        shut_down(self.remotes, ("close", None), self.close_seconds)
        self.closed = True
