"""Factories that build any Gymnasium environment inside a worker, with its own seed and Monitor log."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.utils import RecordConstructorArgs
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from replaybank._arguments import whole_number
from replaybank.envs.copying import step_keeping_last
from replaybank.envs.games import silence_emulator
from replaybank.envs.supervised import SupervisedVecEnv
from replaybank.envs.tensors import VecPyTorch

__all__ = ["TransposeImagesIfRequired", "VecEnv", "VecPyTorch", "make_env"]

MODES = ("train", "test")

EnvFn = Callable[..., gym.Env]
LogDir = str | os.PathLike[str] | None


class TransposeImagesIfRequired(gym.ObservationWrapper, RecordConstructorArgs):
    """Reorders the axes of every `Box` observation that has three, inside a `Dict` too.

    :param env: Any environment.
    :param op: The new order of the axes. One that moves the last axis to the front, as the default does,
        skips images that are already channel-first.
    :raises ValueError: If `op` is not an order of 0, 1 and 2.

    Example::

        env = TransposeImagesIfRequired(gymnasium.make("PongNoFrameskip-v4"))
    """

    def __init__(self, env: gym.Env, op: Sequence[int] = (2, 0, 1)) -> None:
        RecordConstructorArgs.__init__(self, op=op)
        super().__init__(env)
        if sorted(op) != [0, 1, 2]:
            raise ValueError(f"op must be an order of the axes 0, 1 and 2, such as (2, 0, 1), not {op}.")
        self.op = tuple(op)
        self.observation_space = self._transpose_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return self._transpose(observation, self.env.observation_space)

    def _is_required(self, space: gym.Space) -> bool:
        if not isinstance(space, Box) or len(space.shape) != 3:
            return False
        first, _, last = space.shape
        is_channel_first = first == min(space.shape) and first < last and last != 3
        return not (is_channel_first and self.op[0] == 2)

    def _transpose_space(self, space: Any) -> gym.Space:
        if isinstance(space, Dict):
            return Dict([(key, self._transpose_space(member)) for key, member in space.items()])
        if self._is_required(space):
            return Box(space.low.transpose(self.op), space.high.transpose(self.op), dtype=space.dtype)
        return space

    def _transpose(self, observation: Any, space: gym.Space) -> Any:
        if isinstance(space, Dict):
            return {key: self._transpose(observation[key], member) for key, member in space.items()}
        return np.transpose(observation, self.op) if self._is_required(space) else observation


class _WorkerEnv(gym.Wrapper, RecordConstructorArgs):
    """Seeds the first reset, and copies each episode's last observation."""

    def __init__(self, env: gym.Env, seed: int | None) -> None:
        RecordConstructorArgs.__init__(self, seed=seed)
        super().__init__(env)
        self._first_seed = seed
        if seed is not None:
            self.action_space.seed(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        seed = self._first_seed if seed is None else seed
        self._first_seed = None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return step_keeping_last(self.env.step, action)


def _base_seed(env_fn: EnvFn, env_kwargs: Mapping[str, Any], seed: int | None) -> int:
    """The caller's seed, or else the one that `env_fn` would use, or else one from NumPy's generator."""
    if seed is not None:
        return whole_number("seed", seed, low=0)
    parameter = inspect.signature(env_fn).parameters.get("seed")
    own = env_kwargs.get("seed", parameter and parameter.default)
    return int(own if isinstance(own, int | np.integer) and own >= 0 else np.random.randint(2**31 - 1))


def _build_env(
    env_fn: EnvFn, kwargs: dict[str, Any], seed: int, log_path: str | None, info_keywords: tuple[str, ...]
) -> gym.Env:
    silence_emulator()  # Importing it also registers the Atari games in this process.
    env = env_fn(**deepcopy(kwargs))
    if not isinstance(env, gym.Env):
        raise TypeError(f"env_fn must return a gymnasium.Env, not {type(env).__name__}.")
    return TransposeImagesIfRequired(Monitor(_WorkerEnv(env, seed), log_path, info_keywords=info_keywords))


def make_env(
    env_fn: EnvFn,
    env_kwargs: Mapping[str, Any] | None,
    index_col_worker: int,
    index_grad_worker: int,
    index_env: int,
    log_dir: LogDir = None,
    info_keywords: Sequence[str] = (),
    mode: str = "train",
    *,
    seed: int | None = None,
) -> Callable[[], gym.Env]:
    """Get a function that builds one environment, with a Monitor and channel-first images.

    :param env_fn: Builds the environment. It gets a copy of `env_kwargs`, and any of the three indices that
        its signature names.
    :param env_kwargs: Arguments for `env_fn`.
    :param index_col_worker: The index of the collecting worker.
    :param index_grad_worker: The index of the gradient worker.
    :param index_env: The index of the environment within its vector.
    :param log_dir: A folder for `{mode}_{index_grad_worker}_{index_col_worker}_{index_env}.monitor.csv`.
    :param info_keywords: Entries of an episode's last info to log with it.
    :param mode: `"train"` or `"test"`.
    :param seed: Mixed with the indices and `mode` into the seed of the first reset. The default is the `seed`
        argument of `env_fn` if it has one, and otherwise a draw from NumPy's global generator.
    :returns: A function that takes no arguments.
    :raises ValueError: If `mode` is unknown, or an index is negative.

    Example::

        env = make_env(gymnasium.make, {"id": "CartPole-v1"}, 0, 0, 0, seed=0)()
    """
    if mode not in MODES:
        raise ValueError(f"mode must be 'train' or 'test', not {mode!r}.")
    if isinstance(info_keywords, str):
        raise TypeError(f"info_keywords must be a sequence of names, such as ({info_keywords!r},).")
    given = {
        "index_grad_worker": index_grad_worker,
        "index_col_worker": index_col_worker,
        "index_env": index_env,
    }
    indices = {name: whole_number(name, index, low=0) for name, index in given.items()}
    accepted = inspect.signature(env_fn).parameters
    kwargs = deepcopy(dict(env_kwargs or {})) | {name: indices[name] for name in indices if name in accepted}

    identity = (MODES.index(mode), *indices.values())
    mixed = np.random.SeedSequence(_base_seed(env_fn, kwargs, seed), spawn_key=identity).generate_state(1)
    name = "_".join(map(str, (mode, *indices.values())))
    file = f"{name}.{Monitor.EXT}"
    log_path = None if log_dir is None else os.path.join(os.path.expanduser(log_dir), file)
    return partial(_build_env, env_fn, kwargs, int(mixed[0]), log_path, tuple(info_keywords))


@dataclass(frozen=True)
class _VecEnvFactory:
    """`make_vec_env`. The wrapper around its recipe lets plain `pickle` carry lambdas and closures."""

    recipe: CloudpickleWrapper
    size: int

    def __call__(
        self,
        device: torch.device | str = "cpu",
        index_col_worker: int = 1,
        index_grad_worker: int = 1,
        mode: str = "train",
    ) -> VecPyTorch:
        device = torch.device(device)
        builders = [
            self.recipe.var(index_col_worker, index_grad_worker, index, mode=mode)
            for index in range(self.size)
        ]
        return VecPyTorch(DummyVecEnv(builders) if self.size == 1 else SupervisedVecEnv(builders), device)


class VecEnv:
    """A namespace for `create_factory`. This is not SB3's `VecEnv`.

    Example::

        make_vec_env, _, _ = VecEnv.create_factory(gymnasium.make, {"id": "CartPole-v1"})
        env = make_vec_env(device="cpu")
    """

    @classmethod
    def create_factory(
        cls,
        env_fn: EnvFn,
        env_kwargs: Mapping[str, Any] | None = None,
        vec_env_size: int = 1,
        log_dir: LogDir = None,
        info_keywords: Sequence[str] = (),
        *,
        seed: int | None = None,
    ) -> tuple[Callable[..., VecPyTorch], gym.Space, gym.Space]:
        """Get a picklable function that builds the same vector in any process.

        :param env_fn: As in `make_env`.
        :param env_kwargs: As in `make_env`.
        :param vec_env_size: The number of environments. Above 1, each gets a process.
        :param log_dir: As in `make_env`.
        :param info_keywords: As in `make_env`.
        :param seed: As in `make_env`.
        :returns: `(make_vec_env, action_space, observation_space)`. `make_vec_env(device="cpu",
            index_col_worker=1, index_grad_worker=1, mode="train")` returns a `VecPyTorch`.
        :raises TypeError: If `env_fn` does not return a Gymnasium environment.

        Example::

            make_vec_env, _, _ = VecEnv.create_factory(gymnasium.make, {"id": "CartPole-v1"})
        """
        size = whole_number("vec_env_size", vec_env_size)
        kwargs = deepcopy(dict(env_kwargs or {}))
        seed = _base_seed(env_fn, kwargs, seed)
        recipe = partial(make_env, env_fn, kwargs, log_dir=log_dir, info_keywords=info_keywords, seed=seed)
        with recipe(1, 1, 0, log_dir=None)() as sample:
            spaces = sample.action_space, sample.observation_space
        return _VecEnvFactory(CloudpickleWrapper(recipe), size), *spaces
