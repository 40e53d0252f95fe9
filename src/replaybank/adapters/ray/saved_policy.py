"""Loads the policy from any SB3 algorithm's saved file, which does not name its algorithm."""

import os
import pickle
import zipfile
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import ConstantSchedule


class SavedPolicy:
    """The policy alone, and the exploration rate if the algorithm had one. Opening the file runs its code."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        foreign = ValueError(f"{self._path} is not a model that SB3 saved, or it is damaged.")
        with open(path, "rb") as file:
            try:
                data, parameters, _ = load_from_zip_file(file, device="cpu")
            except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
                raise foreign from error
        if not data or "policy_class" not in data or "policy" not in parameters:
            raise foreign
        cls, options = data["policy_class"], data["policy_kwargs"]
        if issubclass(cls, ActorCriticPolicy):  # Off-policy algorithms keep this among the options.
            options["use_sde"] = data["use_sde"]
        self._policy: BasePolicy = cls(
            data["observation_space"], data["action_space"], ConstantSchedule(0.0), **options
        )
        self._policy.load_state_dict(parameters["policy"])
        self._exploration_rate = data.get("exploration_rate", 0.0)

    def check_fits(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        policy = self._policy
        mismatch = ValueError(
            f"{self._path} observes {policy.observation_space} and acts in {policy.action_space}, but the "
            f"environment has {observation_space} and {action_space}. Use the one that it was trained on."
        )
        if policy.action_space != action_space:
            raise mismatch
        try:
            policy.predict(observation_space.sample())  # which also takes images with their channels last
        except (ValueError, AssertionError, KeyError, IndexError) as error:
            raise mismatch from error

    def predict(
        self, obs: Any, state: Any, episode_start: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, Any]:
        policy = self._policy
        if not deterministic and np.random.rand() < self._exploration_rate:
            assert isinstance(policy.action_space, spaces.Discrete)
            return np.random.randint(policy.action_space.n, size=len(episode_start)), state
        if not deterministic and getattr(getattr(policy, "actor", policy), "use_sde", False):
            policy.reset_noise(len(episode_start))  # type: ignore[operator]
        return policy.predict(obs, state, episode_start, deterministic)
