"""Builds the environment that a run's settings describe, the same for training, scoring and collecting."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from replaybank.envs import games, pixels
from replaybank.envs.factory import make_env
from replaybank.runs.config import names
from replaybank.runs.config.presets import suits_cnn
from replaybank.runs.config.settings import Settings
from replaybank.runs.config.signatures import as_annotated, parameters
from replaybank.runs.config.value_checks import check, refuse_unknown

STORABLE = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_ZOO_ATARI_WRAPPER: Any = ("stable_baselines3.common.atari_wrappers.AtariWrapper", {})
# A CNN on a whole 500 x 500 rendering would have over 100 million weights.
_LARGEST_UNRESIZED = 128
_DEFAULT_SIZE = 84

Wrap = Callable[[gym.Env], gym.Env]


def is_atari(env_id: str) -> bool:
    """An unknown id raises `ValueError`."""
    if env_id.startswith("dm_control/"):
        import_module("shimmy")  # which registers these ids
    return games.is_atari(env_id)


def _wrappers(settings: Settings) -> list[tuple[str, Wrap]]:
    calls = settings.wrapper_calls()
    if is_atari(str(settings.env_id)):  # These games always have that wrapper, or its native equivalent.
        calls = [call for call in calls if call != _ZOO_ATARI_WRAPPER]
        if any(name.endswith("AtariWrapper") for name, _ in calls):
            raise ValueError("Atari games already have AtariWrapper. Use --resize and --action-repeat.")
    found = [(name, names.find("--wrapper", name), arguments) for name, arguments in calls]
    return [(name, partial(wrap, **as_annotated(wrap, arguments))) for name, wrap, arguments in found]


def check_names(settings: Settings) -> None:
    """Refuse what can be refused before an environment starts."""
    _wrappers(settings)
    check(
        settings.normalize or {}, parameters(VecNormalize, ["venv", "training"]), "VecNormalize", "normalize."
    )


def _wrapped(env: gym.Env, settings: Settings) -> gym.Env:
    for name, wrap in _wrappers(settings):
        try:
            env = wrap(env)
        except (TypeError, ValueError, AssertionError) as error:
            raise ValueError(f"--wrapper {name} cannot wrap {settings.env_id}: {error}") from error
        if not isinstance(env, gym.Env):
            raise ValueError(f"--wrapper {name} must return a Gymnasium environment, not {env!r}.")
    return env


def _renders_rgb(env_id: str, env: gym.Env) -> bool:
    env.reset()
    try:
        frame = env.render()
    except Exception as error:  # Each graphics library has classes of its own.
        uses_mujoco = "mujoco" in sys.modules
        advice = " With no display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa." if uses_mujoco else ""
        raise ValueError(f"{env_id} failed to render: {error}.{advice}") from error
    return isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)


def _creator(env_id: str) -> Any:
    entry = games.find_spec(env_id).entry_point
    return gym.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry


def make_arguments(settings: Settings) -> dict[str, Any]:
    """What `gym.make` gets. The run records them as they were typed, such as `off` for False."""
    return as_annotated(gym.make, as_annotated(_creator(str(settings.env_id)), settings.env_args or {}))


def _may_render(creator: Any) -> bool:
    """Whether its metadata and its signature leave that open."""
    declared = getattr(creator, "metadata", None)
    if isinstance(declared, dict) and "rgb_array" not in declared.get("render_modes", ()):
        return False
    with suppress(ValueError, TypeError):  # Compiled code may have no signature.
        return bool(parameters(creator).keys() & {"render_mode", "**"})
    return True


def _make(settings: Settings, renders: bool) -> gym.Env:
    env_id = str(settings.env_id)
    arguments = settings.env_args or {}
    cannot_render = f"{env_id} cannot render RGB frames, which --pixels and `play` need."
    if renders and arguments.get("render_mode", "rgb_array") != "rgb_array":
        raise ValueError("--pixels and `play` set render_mode themselves. Remove it from --env-arg.")
    creator = _creator(env_id)
    if renders and not _may_render(creator):
        raise ValueError(cannot_render)
    rendering: dict[str, Any] = {"render_mode": "rgb_array"} if renders else {}
    if arguments:
        refuse_unknown(arguments, parameters(gym.make, ["id", "kwargs"]) | parameters(creator), env_id)
    try:
        env = gym.make(env_id, **make_arguments(settings) | rendering)
    except (TypeError, KeyError, AssertionError) as error:
        if arguments:
            raise ValueError(
                f"{env_id} does not take --env-arg {arguments | rendering}: {error!r}"
            ) from error
        if renders and isinstance(error, TypeError):  # Its **kwargs went to something that refuses them.
            raise ValueError(f"{cannot_render} With a render_mode, it raised {error!r}.") from error
        raise
    if renders and (env.render_mode != "rgb_array" or not _renders_rgb(env_id, env)):
        raise ValueError(cannot_render)
    return env


def _preprocessed(settings: Settings, renders: bool = False) -> gym.Env:
    is_atari(str(settings.env_id))  # A worker process has yet to register the id.
    return pixels.preprocess(
        _wrapped(_make(settings, renders or bool(settings.pixels)), settings),
        action_repeat=settings.action_repeat,
        pixels=settings.pixels,
        resize=settings.resize,
        grayscale=settings.grayscale,
        frame_stack=settings.frame_stack,
    )


def _sb3_can_observe(space: spaces.Space) -> bool:
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    scalars = any(isinstance(part, spaces.Box) and not part.shape for part in parts)  # as dm_control has
    # In a Dict, SB3 gives every image to a CNN, even one that is too small for it.
    small = isinstance(space, spaces.Dict) and any(suits_cnn(part) != is_image_space(part) for part in parts)
    return all(isinstance(part, STORABLE) for part in parts) and not scalars and not small


def _make_one(settings: Settings, renders: bool) -> gym.Env:
    env = _preprocessed(settings, renders)
    if settings.channels_first:
        env = pixels.ChannelsFirst(env)
    if _sb3_can_observe(env.observation_space):
        return env
    if not env.observation_space.is_np_flattenable:
        raise ValueError(
            f"SB3 cannot observe {settings.env_id}'s space, {env.observation_space}. Add a --wrapper."
        )
    return gym.wrappers.FlattenObservation(env)


def _make_game(settings: Settings, spec: Any, arguments: dict[str, Any]) -> gym.Env:
    return _wrapped(games.make_game(spec, **{"render_mode": "rgb_array"} | arguments), settings)


def _build_atari(settings: Settings, n_envs: int, seed: int | None, backend: str) -> VecEnv:
    source: Any = settings.env_id
    arguments = make_arguments(settings)
    skip = settings.action_repeat
    if skip:  # It replaces the skip that an id such as ALE/Pong-v5 has.
        arguments = {"frameskip": 1} | arguments
    if _wrappers(settings):
        spec = games.find_game(source)
        arguments, skip = games.share_out_skip(spec, arguments, skip)
        source = partial(_make_game, settings, spec, arguments)
        arguments = {}
    options = {"frame_skip": skip} | ({"screen_size": settings.resize} if settings.resize else {})
    try:
        return make_env(
            source,
            n_envs,
            framestack=settings.frame_stack or 4,
            seed=seed,
            backend=backend,
            env_kwargs=arguments,
            wrapper_kwargs=options,
        )
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        if not settings.env_args:
            raise
        advice = "" if backend == "sb3" else " --backend sb3 takes all of the game's arguments."
        raise ValueError(f"{settings.env_id} does not take this --env-arg: {error}{advice}") from error


def complete(settings: Settings) -> tuple[Settings, spaces.Space]:
    """Fill in the environment's defaults, and find its action space."""
    env_id = str(settings.env_id)
    check_names(settings)
    if is_atari(env_id):
        wrapped = bool(_wrappers(settings))
        if wrapped and settings.backend not in (None, "sb3"):
            raise ValueError(f"--backend {settings.backend} cannot take a --wrapper. Use --backend sb3.")
        native = not wrapped and not isinstance(games.find_spec(env_id).kwargs.get("frameskip"), tuple)
        settings = settings.with_defaults(backend="ale" if native else "sb3")
        if not (wrapped or settings.env_args):
            return settings, spaces.Discrete(1)
        with closing(build_env(settings, 1, None)) as vector:
            return settings, vector.action_space
    if settings.backend not in (None, "sb3"):
        raise ValueError(
            f"--backend {settings.backend} runs only Atari games, and {env_id} is not one. Leave it out."
        )
    with closing(_preprocessed(settings)) as env:
        observed = env.observation_space
        actions = env.action_space
    if settings.pixels and not settings.resize and max(observed.shape or ()) > _LARGEST_UNRESIZED:
        return complete(replace(settings, resize=_DEFAULT_SIZE))
    merges = pixels.needs_channel_axis(observed) or None
    return settings.with_defaults(backend="sb3", channels_first=merges), actions


def build_env(settings: Settings, n_envs: int, seed: int | None, *, renders: bool = False) -> VecEnv:
    """The environments, with observations and rewards as they are before any `VecNormalize`."""
    assert settings.env_id and settings.backend
    if is_atari(settings.env_id):
        return _build_atari(settings, n_envs, seed, "sb3" if renders else settings.backend)
    return make_vec_env(partial(_make_one, settings, renders), n_envs, seed)


def build_training_env(settings: Settings, seed: int | None, gamma: float) -> VecEnv:
    assert settings.n_envs
    env = build_env(settings, settings.n_envs, seed)
    if settings.normalize is None:
        return env
    options: dict[str, Any] = {"gamma": gamma} | settings.normalize
    space: Any = env.observation_space
    keyed = isinstance(space, spaces.Dict)
    parts = [space.get(key) for key in options.get("norm_obs_keys") or space] if keyed else [space]
    if options.get("norm_obs", True) and not all(
        type(p) is spaces.Box and not is_image_space(p) for p in parts
    ):
        env.close()
        raise ValueError(
            f"normalize takes only Box observations that are not images, and these are {space}. "
            "Set normalize.norm_obs=false, or name such parts in normalize.norm_obs_keys."
        )
    return VecNormalize(env, **options)
