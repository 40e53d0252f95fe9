"""`make_env`: a vector of Atari games for SB3, on the back end of your choice."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_atari_env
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
from replaybank.envs.games import ale, find_game, is_atari, make_game, share_out_skip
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
    """Build `n_envs` Atari games with the standard preprocessing and channel-first observations.

    :param env_id: A game's id, such as `"PongNoFrameskip-v4"` or `"ALE/Pong-v5"`. The `"sb3"` back end
        also takes a function that builds a game which skips no frames.
    :param vec_env_cls: The vector class of the `"sb3"` back end. With `SubprocVecEnv`, a single game still
        runs in the calling process, unless `vec_env_kwargs` says how to start a worker.
    :param framestack: Frames in an observation. Below 2, there is one.
    :param seed: Game `i` is seeded with `seed + i`.
    :param backend: `"sb3"` is SB3's own pipeline, byte for byte. `"ale"` and `"envpool"` step the games on
        native threads: faster, with frames that are close to SB3's but not equal.
    :param kwargs: Arguments of SB3's `make_atari_env`. A back end refuses those that it cannot honour.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}.")
    n_envs = whole_number("n_envs", n_envs)
    framestack = 1 if framestack < 2 else whole_number("framestack", framestack)
    seed = None if seed is None else whole_number("seed", seed, low=0)
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    check_names("make_env", kwargs, _parameters(make_atari_env)[3:])
    env_kwargs = dict(kwargs.pop("env_kwargs", {}))
    wrapper_kwargs = _complete_wrapper_kwargs(kwargs.pop("wrapper_kwargs", {}))

    if backend == "sb3" and callable(env_id):
        ale()  # the function may ask Gymnasium for a game
        build = env_id
        wrapper_kwargs["frame_skip"] = wrapper_kwargs["frame_skip"] or 4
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
        _check_emulator_kwargs(spec, env_kwargs)
        build = partial(make_game, spec, render_mode="rgb_array")

    check_names("monitor_kwargs", kwargs.get("monitor_kwargs", {}), _parameters(Monitor)[2:])
    if vec_env_cls is SubprocVecEnv:
        vec_env_cls = DummyVecEnv if n_envs == 1 and not kwargs.get("vec_env_kwargs") else SupervisedVecEnv
    env = make_atari_env(
        build,
        n_envs,
        seed,
        env_kwargs=env_kwargs,
        wrapper_kwargs=wrapper_kwargs,
        vec_env_cls=vec_env_cls,  # type: ignore[arg-type]
        **kwargs,
    )
    return VecTransposeImage(VecFrameStack(env, framestack) if framestack > 1 else env)


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _complete_wrapper_kwargs(given: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments of `AtariWrapper` and fill in its defaults, but for the skip, which the id sets."""
    _, *parameters = inspect.signature(AtariWrapper).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    check_names("wrapper_kwargs", given, defaults)
    kwargs: dict[str, Any] = defaults | {"frame_skip": None} | given
    kwargs["noop_max"] = whole_number("noop_max", kwargs["noop_max"], low=0)
    kwargs["screen_size"] = whole_number("screen_size", kwargs["screen_size"], low=2)
    if kwargs["frame_skip"] is not None:
        kwargs["frame_skip"] = whole_number("frame_skip", kwargs["frame_skip"])
    fraction("action_repeat_probability", kwargs["action_repeat_probability"])
    return kwargs


def _check_emulator_kwargs(spec: gym.envs.registration.EnvSpec, env_kwargs: dict[str, Any]) -> None:
    if isinstance(spec.entry_point, str):  # A user's subclass may take anything.
        check_names("env_kwargs", env_kwargs, _parameters(ale().AtariEnv) + _parameters(gym.make)[1:-1])
    if (spec.kwargs | env_kwargs).get("obs_type", "rgb") != "rgb":
        raise ValueError("The Atari preprocessing needs obs_type='rgb'; it makes the frames grey itself.")
