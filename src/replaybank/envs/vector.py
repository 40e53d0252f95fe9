"""Any Gymnasium `VectorEnv` behind SB3's `VecEnv` interface."""

import os
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from replaybank.envs.adapted import AdaptedVecEnv, EpisodeLog
from replaybank.envs.batches import copy_row, final_obs, unbatch_info
from replaybank.envs.copying import keeping_last
from replaybank.envs.lives import LostLives
from replaybank.envs.partial_reset import check_wrappers, reset_some, wrappers_of
from replaybank.envs.supervised import EXIT_SECONDS, Failure, WorkerError, describe_failure, stop_processes
from replaybank.schema.tree import leaves, mapped

__all__ = ["GymnasiumVecEnv"]


class _TracebackKeeper:
    """Wraps `AsyncVectorEnv`'s error queue to keep the tracebacks, which Gymnasium only logs."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self.tracebacks: dict[int, str] = {}

    def get(self) -> tuple:
        index, kind, error, trace = self._queue.get()
        self.tracebacks[index] = trace
        return index, kind, error, trace


class GymnasiumVecEnv(AdaptedVecEnv):
    """Makes a Gymnasium vector an SB3 `VecEnv`, whichever autoreset mode it has.

    An episode restarts in the step that ends it, and that step's info has `terminal_observation`,
    `TimeLimit.truncated` and `episode`. Unless the vector is in same-step mode, it must support
    `reset(options={"reset_mask": ...})`.

    :param env: The vector. Closing this one closes it too.
    :param monitor_dir: A folder for Monitor logs, one for each environment.
    :raises ValueError: If the vector, or one of its wrappers, cannot reset one environment alone.

    Example::

        env = GymnasiumVecEnv(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="sync"))
    """

    def __init__(self, env: VectorEnv, *, monitor_dir: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"Expected a gymnasium.vector.VectorEnv, not {type(env).__name__}.")
        self.env = env
        self._core: Any = getattr(env, "unwrapped", env)
        # Vectors share their `metadata` dict with their class, where the last one built overwrites the mode.
        mode = getattr(self._core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._resets_itself = self._mode is AutoresetMode.SAME_STEP
        check_wrappers(env, self._mode)
        self._lives = LostLives(self._core, self._mode)
        if isinstance(self._core, AsyncVectorEnv) and not (self._resets_itself or self._core.shared_memory):
            raise ValueError(
                "With shared_memory=False, AsyncVectorEnv would reset each finished environment twice. "
                "Build it with autoreset_mode='SameStep'."
            )
        if isinstance(self._core, AsyncVectorEnv):
            self._errors = _TracebackKeeper(self._core.error_queue)
            self._core.error_queue = self._errors  # type: ignore[assignment]
        self._has_members = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        # Statistics recorded further in are kept: they may come from below life-loss or reward wrappers.
        recorders = [each for each in wrappers_of(env) if isinstance(each, RecordEpisodeStatistics)]
        self._recorder = recorders[-1] if recorders else None
        self._monitored = self._has_members and self._members_have("episode_returns")
        if self._monitored and monitor_dir is not None:
            raise ValueError("These environments record their episodes already. Drop monitor_dir.")
        self.render_mode = env.render_mode
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._scores = EpisodeLog(env.num_envs, getattr(env.spec, "id", None), monitor_dir)
        self._observations: Any = None

    def reset(self) -> VecEnvObs:
        options = self._options[0]
        if any(other != options for other in self._options):
            raise ValueError("A Gymnasium vector takes the same reset options for all its environments.")
        observations, info = self._call(self.env.reset, seed=self._seeds[0], options=options or None)
        self._lives.note_reset(info)
        self._reset_seeds()
        self._reset_options()
        self._scores.clear()
        self.reset_infos = [unbatch_info(info, index) for index in range(self.num_envs)]
        self._observations = mapped(np.array, observations)
        return self._observations

    def reset_single_env(self, index: int) -> Any:
        self._observations = mapped(np.array, self._observations)
        self._reset_some(np.arange(self.num_envs) == index, finished=False)
        self._scores.clear(index)
        return copy_row(self._observations, index)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        with keeping_last(self._core):
            observations, rewards, terminated, truncated, info = self._call(self.env.step, self._actions)
        self._lives.note_step(info, terminated)
        # Everything is copied, since a vector may write its next results into the same arrays.
        self._observations = mapped(np.array, observations)
        dones = np.logical_or(terminated, truncated)
        self._scores.add(rewards)
        infos = [unbatch_info(info, index) for index in range(self.num_envs)]
        for index, done in enumerate(dones.tolist()):
            reported = infos[index].pop("episode", None) if self._recorder and not self._monitored else None
            if done and self._resets_itself:
                terminal = final_obs(info, index)
                self.reset_infos[index] = infos[index]
                infos[index] = unbatch_info(info.get("final_info", info), index)
            elif done:
                terminal = copy_row(observations, index)
            infos[index]["TimeLimit.truncated"] = done and not terminated[index]
            if done:
                infos[index]["terminal_observation"] = terminal
                if not self._monitored:
                    infos[index]["episode"] = self._scores.finish(index, reported)
        rewards = np.array(rewards, dtype=np.float32)
        if not self._resets_itself and dones.any():
            self._reset_some(dones, finished=True)
        return self._observations, rewards, dones, infos

    def score_so_far(self, index: int) -> float:
        if self._monitored and self._members_have("rewards"):
            return float(sum(self.get_attr("rewards", index)[0]))
        return float(self._recorder.episode_returns[index]) if self._recorder else super().score_so_far(index)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._scores.close()
            try:
                self.env.close()
            except (EOFError, ConnectionError):
                self._stop_workers()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self._call(self.env.render))

    def has_attr(self, attr_name: str) -> bool:
        return self._members_have(attr_name) if self._has_members else hasattr(self.env, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self._has_members:
            return [getattr(self.env, attr_name) for _ in self._get_indices(indices)]
        if not self._members_have(attr_name):  # An unknown name would kill an asynchronous worker.
            raise AttributeError(f"The environment has no attribute {attr_name!r}.")
        values = self._call(self._core.call, "get_wrapper_attr", attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        chosen = list(self._get_indices(indices))
        if isinstance(self._core, SyncVectorEnv):
            return [self._core.envs[index].get_wrapper_attr(method_name)(*args, **kwargs) for index in chosen]
        if not self._has_members:
            return super().env_method(method_name)
        if chosen != list(range(self.num_envs)):
            raise ValueError("AsyncVectorEnv can only call all its environments at once. Drop `indices`.")
        return list(self._call(self._core.call, method_name, *args, **kwargs))

    def _members_have(self, name: str) -> bool:
        return all(self._call(self._core.call, "has_wrapper_attr", name))

    def _reset_some(self, mask: np.ndarray, *, finished: bool) -> None:
        """Reset the environments in `mask`, and write their first observations into the current batch."""
        fresh, info = self._call(reset_some, self.env, self._mode, mask, finished=finished)
        self._lives.note_reset(info)
        (chosen,) = mask.nonzero()
        # EnvPool returns the rows that it reset, and the others return all rows.
        is_whole = len(leaves(fresh)[0]) == self.num_envs
        for old, new in zip(leaves(self._observations), leaves(fresh), strict=True):
            if is_whole and old[~mask].tobytes() != new[~mask].tobytes():
                raise RuntimeError(
                    f"{self.env} changed environments outside `reset_mask`, so it cannot restart one episode "
                    "alone. Build it with autoreset_mode='SameStep', and pass vectorization_mode='sync' or "
                    "'async' to gymnasium.make_vec."
                )
            old[mask] = new[mask] if is_whole else new
        for row, index in enumerate(chosen.tolist()):
            self.reset_infos[index] = unbatch_info(info, index if is_whole else row)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._check_open()
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if isinstance(self._core, AsyncVectorEnv):
                self._report_worker(error)
            raise

    def _report_worker(self, error: Exception) -> NoReturn:
        """Raise `WorkerError` if `error` means that an asynchronous worker is gone, else `error`."""
        raised = [index for index, pipe in enumerate(self._core.parent_pipes) if pipe is None]
        if raised:
            failure = Failure(self._errors.tracebacks[raised[0]])
            message = describe_failure(raised[0], self._core.processes[raised[0]], failure)
        elif isinstance(error, EOFError | ConnectionError):
            sentinels = [process.sentinel for process in self._core.processes]
            dead = wait(sentinels, EXIT_SECONDS)
            if not dead:
                raise error
            index = sentinels.index(dead[0])
            message = describe_failure(index, self._core.processes[index])
        else:
            raise error
        self._stop_workers()
        self.close()
        raise WorkerError(message) from error

    def _stop_workers(self) -> None:
        # AsyncVectorEnv's own close() would wait for answers that will never come.
        stop_processes(self._core.processes, 0)
        for pipe in filter(None, self._core.parent_pipes):
            pipe.close()
        self._core.closed = True
