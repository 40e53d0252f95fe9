"""Playing in an environment that a model trains on, which leaves the model's last observation outdated."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_stack
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from replaybank.collection.replay_sink import mark_gap


def _family(cls: type) -> Iterator[type]:
    yield cls
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield from _family(child)


def _parts(env: VecEnv) -> set[int]:
    """The ids of the vector below any wrappers, and of the environments that it has in this process."""
    vector = env.unwrapped
    return {id(vector), *(id(getattr(each, "unwrapped", each)) for each in vars(vector).get("envs", ()))}


def _models_in_progress(env: VecEnv) -> list[Any]:
    """An environment does not know its model, and a random warm-up is given none, so `gc` finds them."""
    own = _parts(env)
    models = [
        each for each in gc.get_referrers(*_family(BaseAlgorithm)) if BaseAlgorithm in type(each).__mro__
    ]
    started = [model for model in models if getattr(model, "_last_obs", None) is not None]
    return [model for model in started if isinstance(model.env, VecEnv) and own & _parts(model.env)]


def _has_steps_to_take(model: Any) -> bool:
    """Whether this is called from inside the model's `learn`, before its end."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name == "learn")
    is_learning = any(frame.f_locals.get("self") is model for frame in frames)
    return is_learning and model.num_timesteps < model._total_timesteps


def take_over(env: VecEnv) -> None:
    """`env` is about to be reset. A model that trains on it then begins its next `learn` with a reset."""
    models = _models_in_progress(env)
    if learning := next(filter(_has_steps_to_take, models), None):
        raise ValueError(
            f"{type(learning).__name__}.learn() is stepping this environment, and would go on from an "
            "outdated observation. In a callback, play in another environment."
        )
    for model in models:
        model._last_obs = None  # as `set_env` does
        if getattr(model, "replay_buffer", None) is not None:
            with suppress(ValueError):  # A buffer on disk that has been closed gets no more steps.
                mark_gap(model.replay_buffer)
