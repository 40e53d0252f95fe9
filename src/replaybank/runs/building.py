"""From settings to environments and a model."""

import secrets
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

import replaybank
from replaybank._extras import require
from replaybank.envs.factory import make_env
from replaybank.envs.games import find_spec, is_atari
from replaybank.runs.callbacks import buffer_of
from replaybank.runs.recipes import suits_cnn
from replaybank.runs.settings import Settings

_STORABLE = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_ACTION_SPACES = {"dqn": spaces.Discrete, "qrdqn": spaces.Discrete, "sac": spaces.Box, "ppo": _STORABLE}


def _sb3_can_observe(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Dict):
        return isinstance(space, _STORABLE)
    # In a Dict, SB3 gives every image to a CNN, even one that is too small for it.
    return all(
        isinstance(part, _STORABLE) and suits_cnn(part) == is_image_space(part) for part in space.values()
    )


def _make_one(env_id: str) -> gym.Env:
    env = gym.make(env_id)
    if _sb3_can_observe(env.observation_space):
        return env
    if not env.observation_space.is_np_flattenable:
        raise ValueError(
            f"SB3 cannot observe {env_id}'s space, {env.observation_space}. Wrap the environment."
        )
    return gym.wrappers.FlattenObservation(env)


def _action_space(env_id: str) -> spaces.Space:
    with closing(gym.make(env_id)) as env:
        return env.action_space


def complete(settings: Settings) -> Settings:
    """Fill in the defaults, and refuse what this environment cannot do."""
    assert settings.env_id
    env_id, atari = settings.env_id, is_atari(settings.env_id)
    if not atari and settings.backend not in (None, "sb3"):
        raise ValueError(
            f"--backend {settings.backend} runs only Atari games, and {env_id} is none. Leave it out."
        )
    actions = spaces.Discrete(1) if atari else _action_space(env_id)
    fitting = [algo for algo, kinds in _ACTION_SPACES.items() if isinstance(actions, kinds)]  # type: ignore[arg-type]
    if not fitting or np.any(getattr(actions, "start", 0)):
        raise ValueError(f"SB3 cannot act in {env_id}'s action space, {actions}. Wrap the environment.")
    if isinstance(actions, spaces.Box) and not actions.is_bounded():
        raise ValueError(f"SB3 needs bounded actions, and {env_id}'s are {actions}. Wrap the environment.")
    algo = settings.algo or fitting[0]
    if algo not in fitting:
        raise ValueError(
            f"--algo {algo} cannot take the {type(actions).__name__} actions of {env_id}. "
            f"Use --algo {' or '.join(fitting)}."
        )
    native = atari and not isinstance(find_spec(env_id).kwargs.get("frameskip"), tuple)
    replay: dict[str, Any] = {"buffer_size": 1_000_000, "n_steps": 1, "prioritized": False}
    return settings.with_defaults(
        algo=algo,
        steps=10_000_000 if atari else 100_000,
        n_envs=8 if algo == "ppo" else 1,
        backend="ale" if native else "sb3",
        seed=secrets.randbelow(1_000_000),
        device="auto",
        checkpoint_every=100_000 if atari else 10_000,
        eval_episodes=5,
        **({} if algo == "ppo" else replay),
    )


def build_env(settings: Settings, n_envs: int, seed: int | None) -> VecEnv:
    assert settings.env_id and settings.backend
    if is_atari(settings.env_id):
        return make_env(settings.env_id, n_envs, seed=seed, backend=settings.backend)
    return make_vec_env(partial(_make_one, settings.env_id), n_envs, seed)


def check_device(name: str) -> None:
    """SB3 would fall back to the CPU in silence."""
    try:
        if name != "auto":
            th.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"--device {name} is not available here ({cause}). Try --device cpu.") from error


def _algorithm(settings: Settings) -> type[BaseAlgorithm]:
    name = str(settings.algo).upper()
    library = require("sb3_contrib", "contrib") if name == "QRDQN" else stable_baselines3
    return getattr(replaybank, f"Prioritized{name}") if settings.prioritized else getattr(library, name)


def _buffer_arguments(settings: Settings, gamma: float, keyed: bool) -> dict[str, Any]:
    """The algorithm's arguments that choose and configure its buffer."""
    prefix = "CompressedDict" if keyed else "Compressed"
    if settings.algo == "ppo":
        return {"rollout_buffer_class": getattr(replaybank, f"{prefix}RolloutBuffer")}
    if settings.prioritized:
        return {"buffer_size": settings.buffer_size, "n_steps": settings.n_steps}
    return {
        "buffer_size": settings.buffer_size,
        "replay_buffer_class": getattr(replaybank, f"{prefix}ReplayBuffer"),
        "replay_buffer_kwargs": {"n_steps": settings.n_steps, "gamma": gamma},
    }


def build_model(settings: Settings, hyperparameters: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
    arguments = deepcopy(hyperparameters)  # SB3 writes into `policy_kwargs`.
    for name, value in hyperparameters.items():
        if isinstance(value, dict) and "linear" in value:
            arguments[name] = LinearSchedule(value["linear"], 0.0, 1.0)
    arguments |= _buffer_arguments(
        settings, arguments["gamma"], isinstance(env.observation_space, spaces.Dict)
    )
    model = _algorithm(settings)(env=env, seed=settings.seed, device=str(settings.device), **arguments)
    if settings.storage_device not in (None, "host"):  # Not as an argument, which the saved model would need.
        buffer_of(model).storage_device = settings.storage_device
    return model
