"""Atari environments for Tianshou's procedural and high-level APIs, on our wrappers or on EnvPool."""

import sys
from functools import partial
from importlib.util import find_spec as find_module
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from tianshou.env import BaseVectorEnv
from tianshou.highlevel.env import EnvFactoryRegistered, EnvMode, EnvPoolFactory, VectorEnvType
from tianshou.highlevel.trainer import EpochStopCallback, TrainingContext

from replaybank._arguments import whole_number
from replaybank._extras import require
from replaybank.adapters.tianshou.supervised import SupervisedVectorEnv
from replaybank.envs.atari import SCREEN_SIZE, wrap_deepmind
from replaybank.envs.emulators import (
    SEED_LIMIT,
    EmulatorSettings,
    envpool_arguments,
    envpool_fault,
    envpool_task,
)
from replaybank.envs.games import STANDARD_SKIP, find_game, find_spec, make_game, share_out_skip
from replaybank.envs.lives import begin_next_episodes
from replaybank.envs.native import read_settings

PONG_THRESHOLD = 20

# For each kind of vector that has workers: whether it shares memory, and how it starts them.
_WORKER_OPTIONS: dict[VectorEnvType, tuple[bool, Literal["fork"] | None]] = {
    VectorEnvType.SUBPROC: (False, None),
    VectorEnvType.SUBPROC_SHARED_MEM_DEFAULT_CONTEXT: (True, None),
    VectorEnvType.SUBPROC_SHARED_MEM_FORK_CONTEXT: (True, "fork"),
    VectorEnvType.SUBPROC_SHARED_MEM_AUTO: (True, None if sys.platform == "win32" else "fork"),
}


def make_atari_env(
    task: str,
    seed: int,
    num_training_envs: int,
    num_test_envs: int,
    scale: bool = False,
    frame_stack: int = 4,
) -> tuple[gym.Env, BaseVectorEnv, BaseVectorEnv]:
    """Build an Atari game's environments for Tianshou's procedural API, on EnvPool if it is installed.

    Only training has life-loss episodes and clipped rewards, so a test return is a full episode's score.
    A game whose screen EnvPool would crop runs on `wrap_deepmind`.

    :param task: The game's Gymnasium id.
    :param seed: Seeds the environments.
    :param num_training_envs: The size of the training vector.
    :param num_test_envs: The size of the test vector.
    :param scale: Whether frames are float32 from 0 to 1.
    :param frame_stack: Frames in an observation.
    :returns: One environment, the training vector and the test vector.
    :raises ValueError: If `task` is not an Atari game, or a number is not positive.

    Example::

        env, training_envs, test_envs = make_atari_env("PongNoFrameskip-v4", 0, 2, 1)
        training_envs.close()
        test_envs.close()
    """
    envs = AtariEnvFactory(task, frame_stack, scale).create_envs(
        whole_number("num_training_envs", num_training_envs),
        whole_number("num_test_envs", num_test_envs),
        seed=seed,
    )
    envs.env.action_space.seed(seed)
    envs.env.reset(seed=seed)
    return envs.env, envs.training_envs, envs.test_envs


class _PoolWrapper:
    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def __len__(self) -> int:
        return len(self._pool)


class _PoolOfLives(_PoolWrapper):
    """An EnvPool pool whose games go on when a collector resets the environments that have lost a life."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self._is_finished = np.zeros(len(pool), bool)

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple:
        if env_id is not None and self._is_finished[env_id].all():
            observations, info = begin_next_episodes(self._pool, np.asarray(env_id))
        else:
            observations, info = self._pool.reset(env_id, **kwargs)
        self._is_finished[info["env_id"]] = False
        return observations, info

    def step(self, *args: Any, **kwargs: Any) -> tuple:
        *_, terminated, truncated, info = result = self._pool.step(*args, **kwargs)
        self._is_finished[info["env_id"]] = terminated | truncated
        return result


class _ScaledPool(_PoolWrapper):
    """An EnvPool pool whose frames are float32 from 0 to 1, as `ScaledFloatFrame` makes them."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self.observation_space = gym.spaces.Box(0.0, 1.0, pool.observation_space.shape, np.float32)

    def reset(self, *args: Any, **kwargs: Any) -> tuple:
        return self._scale(*self._pool.reset(*args, **kwargs))

    def step(self, *args: Any, **kwargs: Any) -> tuple:
        return self._scale(*self._pool.step(*args, **kwargs))

    @staticmethod
    def _scale(frames: np.ndarray, *rest: Any) -> tuple:
        return frames / np.float32(255), *rest


class AtariEnvFactory(EnvFactoryRegistered):
    """Builds an Atari game's environments for Tianshou's high-level API.

    :param task: The game's Gymnasium id.
    :param frame_stack: Frames in an observation.
    :param scale: Whether frames are float32 from 0 to 1, with or without EnvPool.
    :param use_envpool_if_available: Whether training and test vectors are EnvPool's when it is installed.
        Ids with a random frame skip, which EnvPool lacks, never are; nor are games that it would crop.
    :param venv_type: The kind of vector otherwise.
    :raises ValueError: If `task` is not an Atari game, or `frame_stack` is not positive.

    Example::

        env_factory = AtariEnvFactory("PongNoFrameskip-v4", frame_stack=4)  # for an experiment builder
    """

    class EnvPoolFactoryAtari(EnvPoolFactory):
        """Turns the settings of `parent`'s wrappers into EnvPool's arguments."""

        def __init__(self, parent: "AtariEnvFactory") -> None:
            self.parent = parent

        def create_venv(self, task: str, num_envs: int, mode: EnvMode, seed: int, kwargs: dict) -> Any:
            require("envpool", "envpool")
            pool: Any = super().create_venv(task, num_envs, mode, seed, kwargs)
            pool.action_space.seed(seed)
            if mode is EnvMode.TRAINING:
                pool = _PoolOfLives(pool)
            return _ScaledPool(pool) if self.parent.scale else pool

        def _transform_task(self, task: str) -> str:
            return envpool_task(find_game(task).kwargs["game"])

        def _transform_kwargs(self, kwargs: dict, mode: EnvMode) -> dict:
            settings = self.parent._emulator_settings()
            if fault := envpool_fault(settings):
                raise ValueError(f"{fault}. Build the vector with AtariEnvFactory.create_venv.")
            training = dict.fromkeys(("episodic_life", "reward_clip"), mode is EnvMode.TRAINING)
            return envpool_arguments(settings) | training | super()._transform_kwargs(kwargs, mode)

    def __init__(
        self,
        task: str,
        frame_stack: int,
        scale: bool = False,
        use_envpool_if_available: bool = True,
        venv_type: VectorEnvType = VectorEnvType.SUBPROC_SHARED_MEM_AUTO,
    ) -> None:
        fixed_skip = isinstance(find_game(task).kwargs.get("frameskip", 4), int)
        self.frame_stack = whole_number("frame_stack", frame_stack)
        self.scale = bool(scale)
        on_envpool = use_envpool_if_available and fixed_skip and find_module("envpool") is not None
        super().__init__(
            task=task,
            venv_type=venv_type,
            envpool_factory=self.EnvPoolFactoryAtari(self) if on_envpool else None,
        )

    def create_venv(self, num_envs: int, mode: EnvMode, seed: int | None = None) -> BaseVectorEnv:
        num_envs = whole_number("num_envs", num_envs)
        # Tianshou's EnvPool factory drops the render mode, which is all that watching is for.
        may_pool = self.envpool_factory is not None and mode is not EnvMode.WATCH
        if may_pool and envpool_fault(self._emulator_settings()) is None:
            return super().create_venv(num_envs, mode, seed)
        env_fns = [partial(self.create_env, mode)] * num_envs
        venv_type = VectorEnvType.DUMMY if mode is EnvMode.WATCH else self.venv_type
        venv: BaseVectorEnv
        if venv_type in _WORKER_OPTIONS:
            venv = SupervisedVectorEnv(env_fns, *_WORKER_OPTIONS[venv_type])
        else:
            venv = venv_type.create_venv(env_fns)
        venv.seed(np.random.default_rng(seed).integers(SEED_LIMIT, size=num_envs).tolist())
        return venv

    def _emulator_settings(self) -> EmulatorSettings:
        spec = find_game(self.task)
        env_kwargs, skip = share_out_skip(spec, {}, None)
        wrappers = {
            "frame_skip": skip,
            "noop_max": 30,
            "screen_size": SCREEN_SIZE,
            "action_repeat_probability": 0,
        }
        return read_settings(spec, env_kwargs, wrappers, self.frame_stack)

    def _create_env(self, mode: EnvMode) -> gym.Env:
        spec = find_game(self.task)
        kwargs = self._create_kwargs(mode)
        # Four frames are skipped by the wrapper, which pools them as EnvPool does, rather than by the game.
        unskipped, skip = share_out_skip(spec, kwargs, None)
        game = make_game(spec, **(unskipped if skip == STANDARD_SKIP else kwargs))
        training = mode is EnvMode.TRAINING
        return wrap_deepmind(game, training, training, self.frame_stack, self.scale)


class AtariEpochStopCallback(EpochStopCallback):
    """Stops training at the task's reward threshold, or at 20 for Pong, which has none.

    :param task: The game's Gymnasium id.

    Example::

        assert AtariEpochStopCallback("PongNoFrameskip-v4").should_stop(20.5, None)
    """

    def __init__(self, task: str) -> None:
        self.task = task

    def should_stop(self, mean_rewards: float, context: TrainingContext | None) -> bool:
        spec = None if context is None else context.envs.env.spec
        threshold = (spec or find_spec(self.task)).reward_threshold
        if threshold is None and find_spec(self.task).kwargs.get("game") == "pong":
            threshold = PONG_THRESHOLD
        return threshold is not None and bool(mean_rewards >= threshold)
