"""Chooses actions, with the recurrent state and the action masks that a model needs."""

import inspect
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from replaybank.collection.step import Observations


def check_model(model: Any) -> None:
    if model is not None and not callable(getattr(model, "predict", None)):
        raise TypeError(
            f"The model is a {type(model).__name__}, which has no predict(). Pass an SB3 algorithm "
            "or policy, or None to play at random."
        )


class ActionChooser:
    """Chooses actions for `env` with anything that has SB3's `predict`, or at random if `model` is None."""

    def __init__(self, env: VecEnv, model: Any, deterministic: bool) -> None:
        check_model(model)
        self._env = env
        self._model = model
        self._deterministic = deterministic
        self._state: Any = None
        parameters = {} if model is None else inspect.signature(model.predict).parameters
        self._takes_state = "state" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._takes_masks = "action_masks" in parameters and env.has_attr("action_masks")

    def choose(self, obs: Observations, episode_starts: np.ndarray) -> np.ndarray:
        if self._model is None:
            return np.array([self._env.action_space.sample() for _ in range(self._env.num_envs)])
        options: dict[str, Any] = {"deterministic": self._deterministic}
        if self._takes_state:
            options.update(state=self._state, episode_start=episode_starts)
        if self._takes_masks:
            options["action_masks"] = np.stack(self._env.env_method("action_masks"))
        actions, self._state = self._model.predict(obs, **options)
        return np.array(actions)
