"""Loads the policy from any SB3 algorithm's saved file, which does not name its algorithm."""

import os
import pickle
import zipfile
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import ConstantSchedule

from replaybank.envs.pixels import needs_channel_axis
from replaybank.runs.folder import RunFolder

_NORMALIZATION = "observation_normalization"


def keep_normalization(model: BaseAlgorithm) -> None:
    """Make every file that `model` saves hold the statistics of its `VecNormalize`, as they are then."""
    env = model.get_vec_normalize_env()
    if env is not None and env.norm_obs:  # Not the wrapper itself: once loaded, it could not be saved again.
        setattr(
            model, _NORMALIZATION, {name: getattr(env, name) for name in ("obs_rms", "epsilon", "clip_obs")}
        )


def _normalized(obs: Any, obs_rms: Any, epsilon: float, clip_obs: float) -> Any:
    """What `VecNormalize.normalize_obs` returns."""
    if isinstance(obs_rms, dict):
        return obs | {key: _normalized(obs[key], each, epsilon, clip_obs) for key, each in obs_rms.items()}
    scaled = (obs - obs_rms.mean) / np.sqrt(obs_rms.var + epsilon)
    return np.clip(scaled, -clip_obs, clip_obs).astype(np.float32)


class SavedPolicy:
    """The policy, with any exploration rate and normalization. Opening the file runs its code."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        foreign = ValueError(f"{path} is not a model that SB3 saved, or it is damaged.")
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
        policy = cls(data["observation_space"], data["action_space"], ConstantSchedule(0.0), **options)
        policy.load_state_dict(parameters["policy"])
        self._adopt(os.fspath(path), policy, data)

    def _adopt(self, name: str, policy: BasePolicy, attributes: dict[str, Any]) -> None:
        self.name, self.steps = name, attributes.get("num_timesteps", 0)
        self._policy, self._normalization = policy, attributes.get(_NORMALIZATION)
        self._exploration_rate = attributes.get("exploration_rate", 0.0)

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "SavedPolicy":
        """Acts as `model` would if it were saved now and opened."""
        agent = cls.__new__(cls)
        agent._adopt("The model", model.policy, vars(model))
        return agent

    @classmethod
    def of_run(cls, folder: RunFolder, *, best: bool = False) -> "SavedPolicy":
        """The run's newest model, or its best. The run may be training meanwhile."""
        if best:
            if not folder.best_model.exists():
                raise ValueError(f"{folder.path} has no best model. Only a run with --eval-every keeps one.")
            return cls(folder.best_model)
        agent = folder.read_newest(cls)
        if agent is None:
            raise ValueError(f"{folder.path} has no checkpoint yet. Wait for its first, or resume it.")
        return agent

    @property
    def takes_unmerged_frames(self) -> bool:
        """Whether it was trained on frames that a new run would rearrange for a CNN."""
        return needs_channel_axis(self._policy.observation_space)

    def check_fits(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        policy = self._policy
        mismatch = ValueError(
            f"{self.name} observes {policy.observation_space} and acts in {policy.action_space}, but the "
            f"environment has {observation_space} and {action_space}. Use the one that it was trained on."
        )
        if policy.action_space != action_space:
            raise mismatch
        try:  # `predict` also takes images with their channels last.
            policy.predict(deepcopy(observation_space).sample(), deterministic=True)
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
        if self._normalization is not None:
            obs = _normalized(obs, **self._normalization)
        return policy.predict(obs, state, episode_start, deterministic)
