"""From a request to complete settings, and from those to a model."""

import secrets
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from replaybank.envs.pixels import SMALLEST_CNN_INPUT
from replaybank.runs import environments
from replaybank.runs.callbacks import buffer_of
from replaybank.runs.config import arguments, request
from replaybank.runs.config.presets import suits_cnn
from replaybank.runs.config.settings import Settings
from replaybank.runs.folder import RECORD, RunFolder
from replaybank.runs.policies.saved_policy import keep_normalization

# The first that fits is the default.
_ACTION_SPACES: dict[str, Any] = {
    "dqn": spaces.Discrete,
    "qrdqn": spaces.Discrete,
    "sac": spaces.Box,
    "ppo": environments.STORABLE,
    "td3": spaces.Box,
}


def complete(settings: Settings) -> Settings:
    """Fill in the defaults, and refuse what this environment cannot do."""
    settings, actions = environments.complete(settings)
    env_id = settings.env_id
    atari = environments.is_atari(str(settings.env_id))
    fitting = [algo for algo, kinds in _ACTION_SPACES.items() if isinstance(actions, kinds)]
    if not fitting or np.any(getattr(actions, "start", 0)):
        raise ValueError(f"SB3 cannot act in {env_id}'s action space, {actions}. Add a --wrapper.")
    if isinstance(actions, spaces.Box) and not actions.is_bounded():
        raise ValueError(f"SB3 needs bounded actions, and {env_id}'s are {actions}. Add a --wrapper.")
    algo = settings.algo or fitting[0]
    if algo not in fitting:
        raise ValueError(
            f"--algo {algo} cannot take the {type(actions).__name__} actions of {env_id}. "
            f"Use --algo {' or '.join(fitting)}."
        )
    replay: dict[str, Any] = {"buffer_size": 1_000_000, "n_steps": 1, "prioritized": False}
    return settings.with_defaults(
        algo=algo,
        steps=10_000_000 if atari else 100_000,
        n_envs=8 if algo == "ppo" else 1,
        seed=secrets.randbelow(1_000_000),
        device="auto",
        checkpoint_every=100_000 if atari else 10_000,
        eval_episodes=5,
        **({} if algo == "ppo" else replay),
    )


def _checked_for(algo: str, settings: Settings, given: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    settings, given = request.resolve_n_steps(replace(settings, algo=algo), algo, given)
    return settings, arguments.checked(settings, given)


def _check_for_any_default(settings: Settings, given: dict[str, Any]) -> None:
    """The default algorithm depends on the environment's actions, so any of these may be the one."""
    known = {algo: arguments.annotations(Settings(algo=algo)) for algo in ("dqn", "sac", "ppo")}
    arguments.check_names(given, [name for names in known.values() for name in names], "The algorithm")
    errors = []
    for algo in sorted(known, key=lambda algo: len(given.keys() - known[algo].keys())):
        try:
            _checked_for(algo, settings, given)
            return
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def complete_request(settings: Settings, given: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """`complete` settings and checked arguments. What no algorithm takes is refused with no environment."""
    if settings.algo:
        _checked_for(settings.algo, settings, given)
    else:
        _check_for_any_default(settings, given)
    completed = complete(settings)
    asked, given = _checked_for(str(completed.algo), settings, given)
    return asked.with_defaults(**completed.given()), given


def checked_record(folder: RunFolder) -> tuple[Settings, dict[str, Any]]:
    """The run's record, checked again because it may have been edited."""
    settings, hyperparameters = folder.read_record()
    try:
        environments.check_names(settings)
        return settings, arguments.checked(settings, hyperparameters)
    except ValueError as error:
        raise ValueError(f"In {folder.path / RECORD}: {error}") from error


def check_device(name: str) -> None:
    """SB3 would fall back to the CPU without a word."""
    try:
        if name != "auto":
            th.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"--device {name} is not available here ({cause}). Try --device cpu.") from error


def _check_policy(hyperparameters: dict[str, Any], space: spaces.Space) -> None:
    policy = hyperparameters["policy"]
    options = hyperparameters.get("policy_kwargs") or {}
    if policy == "MultiInputPolicy" and not isinstance(space, spaces.Dict):
        raise ValueError(f"MultiInputPolicy needs Dict observations, and these are {space}.")
    custom = "features_extractor_class" in options or options.get("normalize_images") is False
    if policy == "CnnPolicy" and not custom and not suits_cnn(space):
        raise ValueError(
            f"CnnPolicy needs an image of at least {SMALLEST_CNN_INPUT} pixels a side, and the observations "
            f"are {space}. Use --pixels, a larger --resize or another --policy."
        )


def build_model(settings: Settings, hyperparameters: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
    _check_policy(hyperparameters, env.observation_space)
    cls = arguments.algorithm(settings)
    options = arguments.for_sb3(settings, hyperparameters, env)
    try:
        model = cls(env=env, seed=settings.seed, device=str(settings.device), **options)
    except (AssertionError, TypeError, KeyError, RuntimeError) as error:  # SB3's ways to refuse an argument
        raise ValueError(f"{cls.__name__} cannot be built with these arguments: {error}") from error
    if settings.storage_device not in (None, "host"):  # Not as an argument, which the saved model would need.
        buffer_of(model).storage_device = settings.storage_device
    # A model that is loaded later gets a buffer in memory, and leaves the run's folder alone.
    getattr(model, "replay_buffer_kwargs", {}).pop("directory", None)
    keep_normalization(model)
    return model
