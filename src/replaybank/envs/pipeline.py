"""The Atari preprocessing pipeline: its settings, and the order of its wrappers.

There are two presets. `SB3_WRAPPERS` gives SB3's frames byte for byte, and `atari.py` has the one behind
`wrap_deepmind`. The native back ends take the same settings and apply them in the emulator.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import RecordConstructorArgs
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.env_util import is_wrapped

from replaybank._arguments import fraction, whole_number
from replaybank.envs._checks import check_names
from replaybank.envs.games import require_recent_ale

# The settings are the arguments of SB3's `AtariWrapper`, with its defaults.
DEFAULTS: dict[str, Any] = {
    name: parameter.default
    for name, parameter in inspect.signature(sb3.AtariWrapper).parameters.items()
    if name != "env"
}


class Preset(NamedTuple):
    """The wrapper that does each stage of the pipeline."""

    noops: Callable[[gym.Env, int], gym.Env]
    skip: Callable[[gym.Env, int], gym.Env]
    life_loss: Callable[[gym.Env], gym.Env]
    fire: Callable[[gym.Env], gym.Env]
    frames: Callable[[gym.Env, int], gym.Env]
    clip: Callable[[gym.Env], gym.Env]


def check_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `make_env`'s `wrapper_kwargs`, and fill in every default but `frame_skip`, which the id sets."""
    check_names("wrapper_kwargs", given, DEFAULTS)
    settings = DEFAULTS | {"frame_skip": None} | dict(given)
    settings["noop_max"] = whole_number("noop_max", settings["noop_max"], low=0)
    settings["screen_size"] = whole_number("screen_size", settings["screen_size"], low=2)
    if settings["frame_skip"] is not None:
        settings["frame_skip"] = whole_number("frame_skip", settings["frame_skip"])
    fraction("action_repeat_probability", settings["action_repeat_probability"])
    return settings


def preprocess(env: gym.Env, preset: Preset, **changes: Any) -> gym.Env:
    """Wrap `env` with the default settings and `changes` to them.

    A stage is left out if the game lacks its action: Backgammon has no NOOP, and Freeway no FIRE.
    """
    settings = DEFAULTS | changes
    meanings = action_meanings(env)
    env = with_numbered_actions(env)
    if settings["action_repeat_probability"] > 0:
        env = sb3.StickyActionEnv(env, settings["action_repeat_probability"])
    if settings["noop_max"] > 0 and meanings[0] == "NOOP":
        env = preset.noops(env, settings["noop_max"])
    if settings["frame_skip"] > 1:
        env = preset.skip(env, settings["frame_skip"])
    if settings["terminal_on_life_loss"]:
        env = preset.life_loss(env)
    if meanings[1:2] == ["FIRE"]:
        env = preset.fire(env)
    env = preset.frames(env, settings["screen_size"])
    return preset.clip(env) if settings["clip_reward"] else env


def action_meanings(env: gym.Env) -> list[str]:
    if not hasattr(env.unwrapped, "get_action_meanings"):
        raise ValueError(f"{env.unwrapped} is not an Atari game: it has no get_action_meanings().")
    return env.unwrapped.get_action_meanings()


class _NumberedActions(gym.ActionWrapper, RecordConstructorArgs):
    """Lets a game with continuous actions also take actions 0, 1 and 2, which the wrappers use on reset."""

    # NOOP, FIRE and UP, as (radius, angle, fire).
    _JOYSTICK = np.array([[0, 0, 0], [0, 0, 1], [1, np.pi / 2, 0]], np.float32)

    def __init__(self, env: gym.Env) -> None:
        require_recent_ale("continuous=True")
        RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def action(self, action: Any) -> np.ndarray:
        if isinstance(action, int):
            return self._JOYSTICK[action]
        if np.shape(action) != (3,):
            raise ValueError(f"A continuous Atari action is (radius, angle, fire), not {action!r}.")
        return np.asarray(action, np.float32)


def with_numbered_actions(env: gym.Env) -> gym.Env:
    """`env`, wrapped if that is needed for it to take actions 0, 1 and 2."""
    is_continuous = getattr(env.unwrapped, "continuous", False) and isinstance(env.action_space, Box)
    return _NumberedActions(env) if is_continuous and not is_wrapped(env, _NumberedActions) else env


SB3_WRAPPERS = Preset(
    noops=sb3.NoopResetEnv,
    skip=sb3.MaxAndSkipEnv,
    life_loss=sb3.EpisodicLifeEnv,
    fire=sb3.FireResetEnv,
    frames=lambda env, size: sb3.WarpFrame(env, size, size),
    clip=sb3.ClipRewardEnv,
)


class AtariWrapper(sb3.AtariWrapper):
    """SB3's `AtariWrapper`, extended to games without a NOOP action and to continuous actions."""

    def __init__(self, env: gym.Env, **settings: Any) -> None:
        action_meanings(env)
        if (env.observation_space.shape or ())[2:] != (3,):
            raise ValueError(
                f"The Atari preprocessing needs RGB frames, but {env.unwrapped} observes "
                f"{env.observation_space}. Build it with obs_type='rgb' and without sound_obs."
            )
        gym.Wrapper.__init__(self, preprocess(env, SB3_WRAPPERS, **settings))
