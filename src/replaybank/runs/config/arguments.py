"""An algorithm's arguments: checked as plain data, as `run.json` holds them, and made into SB3's objects."""

import re
from collections.abc import Collection
from copy import deepcopy
from typing import Any, Literal

import numpy as np
import stable_baselines3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule

import replaybank
from replaybank._extras import require
from replaybank.runs.config import names
from replaybank.runs.config.request import SETTING_NAMES
from replaybank.runs.config.settings import Settings, shown, suggestion
from replaybank.runs.config.signatures import parameters
from replaybank.runs.config.value_checks import check

_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_CLASSES: dict[str, type] = {
    "policy": BasePolicy,
    "replay_buffer_class": BaseBuffer,
    "rollout_buffer_class": BaseBuffer,
}
# For each of the policy's classes: where a bare name is looked up, its base, and its first argument.
_POLICY_CLASSES = {
    "activation_fn": ("torch.nn", th.nn.Module, ""),
    "optimizer_class": ("torch.optim", th.optim.Optimizer, "params"),
    "features_extractor_class": (
        "stable_baselines3.common.torch_layers",
        BaseFeaturesExtractor,
        "observation_space",
    ),
}
_SET_BY_THE_RUN = {
    "env": "Give an ENV_ID.",
    "tensorboard_log": "The log goes to tensorboard/ in the run folder.",
    "action_noise": "Set noise_type and noise_std.",
}
# What a buffer is given by its algorithm, or by the run's settings.
_BUFFER_SKIPS = (
    *("buffer_size", "observation_space", "action_space", "device", "n_envs", "optimize_memory_usage", "env"),
    *("n_steps", "prioritized", "storage_device", "directory", "gamma", "gae_lambda"),
)


def algorithm(settings: Settings) -> type[BaseAlgorithm]:
    name = str(settings.algo).upper()
    library = require("sb3_contrib", "contrib") if name == "QRDQN" else stable_baselines3
    return getattr(replaybank, f"Prioritized{name}") if settings.prioritized else getattr(library, name)


def _subclass(setting: str, text: str, home: str, base: type) -> type:
    found = names.find(setting, text, (home,))
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{setting} must be a subclass of {base.__name__}, and {text} is not.")
    return found


def policy_class(settings: Settings, text: str) -> type:
    aliases = algorithm(settings).policy_aliases
    if text in aliases:
        return aliases[text]
    if text.isidentifier():
        raise ValueError(f"There is no policy {text}. {suggestion(text, aliases)}")
    return _subclass("policy", text, "", aliases["MlpPolicy"])


def _policy_class_argument(name: str, text: str) -> type:
    home, base, _ = _POLICY_CLASSES[name]
    return _subclass(f"policy_kwargs.{name}", text.removeprefix("nn."), home, base)


def policy_options(given: dict[str, Any]) -> dict[str, Any]:
    """`policy_kwargs`, with the classes in place of their names."""
    return given | {
        name: _policy_class_argument(name, given[name]) for name in given.keys() & _POLICY_CLASSES
    }


def class_names(given: dict[str, Any]) -> list[tuple[str, type]]:
    """Each text in these unchecked arguments that would be looked up as a class, and that class's base."""
    found: list[tuple[Any, type]] = [(given.get(name), base) for name, base in _CLASSES.items()]
    if isinstance(options := given.get("policy_kwargs"), dict):
        for name, (_, base, _) in _POLICY_CLASSES.items():
            if isinstance(text := options.get(name), str):
                found.append((text.removeprefix("nn."), base))
    return [(text, base) for text, base in found if isinstance(text, str)]


def _buffer_prefix(settings: Settings) -> str:
    return "rollout_buffer" if settings.algo == "ppo" else "replay_buffer"


def _buffer_class(settings: Settings, given: dict[str, Any], keyed: bool) -> type:
    kind = "Rollout" if settings.algo == "ppo" else "Replay"
    setting = f"{_buffer_prefix(settings)}_class"
    if (text := given.get(setting)) is None:
        return getattr(replaybank, f"Compressed{'Dict' if keyed else ''}{kind}Buffer")
    text = "CompressedHerReplayBuffer" if text == "HerReplayBuffer" else text  # as rl-zoo3 names it
    base = getattr(replaybank, f"Compressed{kind}Buffer")
    return _subclass(setting, text, "replaybank", base)


def _check_policy(settings: Settings, text: str, given: dict[str, Any]) -> dict[str, Any]:
    known = parameters(policy_class(settings, text), ("observation_space", "action_space", "lr_schedule"))
    known.pop("use_sde", None)  # The algorithm passes its own.
    given = check(given, known, "The policy", "policy_kwargs.")
    classes = {name: _policy_class_argument(name, given[name]) for name in given.keys() & _POLICY_CLASSES}
    for name, cls in ({"optimizer_class": th.optim.Adam} | classes).items():
        kwargs = name.replace("_class", "_kwargs")
        if kwargs != name and given.get(kwargs):
            known = parameters(cls, (_POLICY_CLASSES[name][2], "lr"))
            given[kwargs] = check(given[kwargs], known, cls.__name__, f"policy_kwargs.{kwargs}.")
    return given


def _check_buffer(settings: Settings, given: dict[str, Any]) -> dict[str, Any]:
    name = f"{_buffer_prefix(settings)}_kwargs"
    cls = _buffer_class(settings, given, False)
    options = given.get(name) or {}
    known: dict[str, Any] = {}
    for each in cls.__mro__:  # A subclass's **kwargs go to its parent.
        known = parameters(each, _BUFFER_SKIPS) | known
        if known.pop("**", None) is None:
            break
    if "scaled_actions" in options:
        raise ValueError(f"{name}.scaled_actions cannot be set: the model always scales its actions.")
    if taken := [option for option in options if option in _BUFFER_SKIPS]:
        setting = "--buffer-directory" if taken[0] == "directory" else taken[0]
        raise ValueError(f"{name}.{taken[0]} comes from the run. Set {setting} itself, if it needs a value.")
    if not settings.prioritized and (idle := sorted(options.keys() & known.keys() & {"alpha", "beta"})):
        raise ValueError(f"{name}.{idle[0]} has no effect without --prioritized. Add that, or leave it out.")
    return check(options, known, cls.__name__, f"{name}.")


def _check_text(given: dict[str, Any]) -> None:
    """The arguments that take a few words in place of a number."""
    for name, pattern in (("ent_coef", r"auto(_\d*\.?\d+(e-?\d+)?)?"), ("target_entropy", "auto")):
        if isinstance(given.get(name), str) and not re.fullmatch(pattern, given[name]):
            raise ValueError(f"{name} must be a number or auto, not {shown(given[name])}.")
    if isinstance(frequency := given.get("train_freq"), list) and frequency[1] not in ("step", "episode"):
        raise ValueError(f"The unit of train_freq must be step or episode, not {shown(frequency[1])}.")


def annotations(settings: Settings) -> dict[str, Any]:
    """The type of each argument that `settings.algo` can be given."""
    known = parameters(algorithm(settings))
    if "action_noise" in known:
        known |= {"noise_type": Literal["normal", "ornstein-uhlenbeck", None], "noise_std": float}
    return {name: annotation for name, annotation in known.items() if name not in _SET_BY_THE_RUN}


def check_names(given: dict[str, Any], known: Collection[str], owner: str) -> None:
    for name in given:
        if name in _SET_BY_THE_RUN:
            raise ValueError(f"{name} cannot be set. {_SET_BY_THE_RUN[name]}")
        if name not in known:
            advice = suggestion(name, {*known, *SETTING_NAMES})
            if name in parameters(ActorCriticPolicy):
                advice = f"Write policy_kwargs.{name}."
            raise ValueError(f"{owner} has no argument {name}. {advice}")


def checked(settings: Settings, given: dict[str, Any]) -> dict[str, Any]:
    """`given` in its recorded form, if `settings.algo` takes it all. No environment is needed."""
    if misplaced := given.keys() & (SETTING_NAMES | ({"n_steps"} if settings.algo != "ppo" else set())):
        raise ValueError(f"{min(misplaced)} belongs among the settings, not the hyperparameters.")
    known = annotations(settings)
    owner = str(settings.algo).upper()
    check_names(given, known, owner)
    given = check(given, known, owner)
    _check_text(given)
    policy = _check_policy(settings, given.get("policy", "CnnPolicy"), given.get("policy_kwargs") or {})
    parts = {"policy_kwargs": policy, f"{_buffer_prefix(settings)}_kwargs": _check_buffer(settings, given)}
    return given | {name: part for name, part in parts.items() if part}


def _noise(kind: str | None, std: float | None, space: spaces.Space) -> Any:
    if kind is None:
        return None
    if std is None:
        raise ValueError("noise_type needs a noise_std, such as 0.1.")
    return _NOISES[kind](np.zeros(space.shape or ()), np.full(space.shape or (), std))


def for_sb3(settings: Settings, recorded: dict[str, Any], env: Any) -> dict[str, Any]:
    """The constructor's arguments, from those that `checked` has passed."""
    arguments = deepcopy(recorded)  # SB3 writes into `policy_kwargs`.
    for name, value in recorded.items():
        if isinstance(value, dict) and list(value) == ["linear"]:
            arguments[name] = LinearSchedule(value["linear"], 0.0, 1.0)
    arguments["policy"] = policy_class(settings, recorded["policy"])
    if arguments.get("policy_kwargs"):
        arguments["policy_kwargs"] = policy_options(arguments["policy_kwargs"])
    if isinstance(recorded.get("train_freq"), list):
        arguments["train_freq"] = tuple(recorded["train_freq"])
        if arguments["train_freq"][1] == "episode" and env.num_envs > 1:
            raise ValueError("train_freq can count episodes only with one environment. Use --n-envs 1.")
    if recorded.keys() & {"noise_type", "noise_std"}:
        if "noise_type" not in recorded:
            raise ValueError("noise_std needs a noise_type: normal or ornstein-uhlenbeck.")
        kind = arguments.pop("noise_type")
        std = arguments.pop("noise_std", None)
        arguments["action_noise"] = _noise(kind, std, env.action_space)

    keyed = isinstance(env.observation_space, spaces.Dict)
    arguments[f"{_buffer_prefix(settings)}_class"] = _buffer_class(settings, recorded, keyed)
    if settings.algo == "ppo":
        return arguments
    options = arguments.get("replay_buffer_kwargs") or {}
    if settings.prioritized:
        arguments["n_steps"] = settings.n_steps
    else:  # Given to the model, it would make SB3 warn that the buffer ignores it.
        options["n_steps"] = settings.n_steps
    if settings.buffer_directory is not None:
        options["directory"] = settings.buffer_directory
    return arguments | {"buffer_size": settings.buffer_size, "replay_buffer_kwargs": options}
