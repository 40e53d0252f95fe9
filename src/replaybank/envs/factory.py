"""`make_env`: a vector of Atari environments for SB3, on the back end of your choice."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecTransposeImage,
)

from replaybank._arguments import fraction, whole_number
from replaybank.envs._checks import check_names
from replaybank.envs.games import (
    STANDARD_SKIP,
    ale,
    find_game,
    is_atari,
    load_rom,
    make_game,
    require_recent_ale,
    share_out_skip,
)
from replaybank.envs.pipeline import AtariWrapper, check_settings
from replaybank.envs.supervised import SupervisedVecEnv

__all__ = ["BACKENDS", "is_atari", "make_env"]

BACKENDS = ("sb3", "ale", "envpool")


def make_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int,
    vec_env_cls: type[VecEnv] | None = SubprocVecEnv,
    framestack: int = 4,
    seed: int | None = None,
    *,
    backend: str = "sb3",
    **kwargs: Any,
) -> VecEnv:
    """Build `n_envs` Atari environments with the standard preprocessing and channel-first observations.

    :param env_id: A game's id, such as `"PongNoFrameskip-v4"` or `"ALE/Pong-v5"`. The `"sb3"` back end
        also takes a function that builds an environment with no frame skip.
    :param n_envs: The number of environments.
    :param vec_env_cls: The vector class of the `"sb3"` back end. With `SubprocVecEnv`, a single environment
        still runs in the calling process, unless `vec_env_kwargs` says how to start a worker.
    :param framestack: The number of frames in an observation. Values below 2 give one frame.
    :param seed: Environment `i` is seeded with `seed + i`.
    :param backend: `"sb3"` gives SB3's frames byte for byte. `"ale"` and `"envpool"` use native threads:
        they are faster, and their frames are close to SB3's but not equal. `"envpool"` runs on ale-py's
        threads where EnvPool would crop the screen or pool frames unasked.
    :param kwargs: Arguments of SB3's `make_atari_env`.
    :returns: An SB3 `VecEnv`.
    :raises ValueError: If the id is unknown, or the back end does not support an argument.
    :raises ImportError: If the back end needs a package that is missing or too old.

    Example::

        env = replaybank.make_env("PongNoFrameskip-v4", 2, seed=0, backend="ale")
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}.")
    n_envs = whole_number("n_envs", n_envs)
    framestack = (
        1 if isinstance(framestack, Real) and framestack < 2 else whole_number("framestack", framestack)
    )
    seed = None if seed is None else whole_number("seed", seed, low=0)
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    check_names("make_env", kwargs, _parameters(make_atari_env)[3:])
    if "monitor_dir" in kwargs:
        kwargs["monitor_dir"] = os.path.expanduser(kwargs["monitor_dir"])
    env_kwargs = dict(kwargs.pop("env_kwargs", {}))
    chosen = kwargs.pop("wrapper_kwargs", {})
    wrapper_kwargs = check_settings(chosen)

    if backend == "sb3" and callable(env_id):
        ale()  # the function may ask Gymnasium for a game
        build = env_id
        wrapper_kwargs["frame_skip"] = wrapper_kwargs["frame_skip"] or STANDARD_SKIP
    else:
        spec = find_game(env_id)  # type: ignore[arg-type]
        env_kwargs, wrapper_kwargs["frame_skip"] = share_out_skip(
            spec, env_kwargs, wrapper_kwargs["frame_skip"]
        )
        if backend != "sb3":
            if vec_env_cls not in (SubprocVecEnv, None):
                raise ValueError(f"backend={backend!r} is its own vector class. Drop vec_env_cls.")
            from replaybank.envs.native import make_native_env

            return make_native_env(
                backend, spec, n_envs, framestack, seed, env_kwargs, wrapper_kwargs, kwargs
            )
        _check_emulator_kwargs(spec, env_kwargs, chosen.get("noop_max", 0))
        build = partial(make_game, spec, render_mode="rgb_array")

    if wrapper_kwargs["screen_size"] <= framestack:
        raise ValueError(
            f"screen_size must be larger than framestack={framestack}, or SB3 cannot tell an image's "
            "channels from its rows."
        )
    check_names("monitor_kwargs", kwargs.get("monitor_kwargs", {}), _parameters(Monitor)[2:])
    if vec_env_cls is SubprocVecEnv:
        vec_env_cls = DummyVecEnv if n_envs == 1 and not kwargs.get("vec_env_kwargs") else SupervisedVecEnv
    env = make_vec_env(
        build,
        n_envs,
        seed,
        wrapper_class=AtariWrapper,
        env_kwargs=env_kwargs,
        wrapper_kwargs=wrapper_kwargs,
        vec_env_cls=vec_env_cls,  # type: ignore[arg-type]
        **kwargs,
    )
    return VecTransposeImage(VecFrameStack(env, framestack) if framestack > 1 else env)


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _check_emulator_kwargs(spec: EnvSpec, env_kwargs: dict[str, Any], noop_max: int) -> None:
    """Refuse here what would otherwise fail inside a worker, or be ignored."""
    options = spec.kwargs | env_kwargs
    if options.get("obs_type", "rgb") != "rgb":
        raise ValueError("The Atari preprocessing needs obs_type='rgb'; it makes the frames grey itself.")
    if options.get("sound_obs"):
        raise ValueError("The Atari preprocessing handles frames only. Drop sound_obs.")
    if not isinstance(spec.entry_point, str):  # A user's subclass may take any arguments.
        return
    check_names("env_kwargs", env_kwargs, _parameters(ale().AtariEnv) + _parameters(gym.make)[1:-1])
    fraction("repeat_action_probability", options.get("repeat_action_probability", 0))
    whole_number("max_num_frames_per_episode", options.get("max_num_frames_per_episode") or 0, low=-(2**31))
    if options.get("continuous"):
        require_recent_ale("continuous=True")
    if noop_max or env_kwargs.keys() & {"game", "mode", "difficulty"}:
        rom = load_rom(options["game"], options.get("mode"), options.get("difficulty"))
        has_all_actions = options.get("full_action_space") or options.get("continuous")
        if noop_max and not has_all_actions and ale().Action.NOOP not in rom.getMinimalActionSet():
            raise ValueError(
                f"{spec.id} has no NOOP action, so it cannot start with no-ops. Drop noop_max, or add "
                "env_kwargs={'full_action_space': True}."
            )
