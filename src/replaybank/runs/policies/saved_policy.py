"""A trained policy by itself, which acts as its model did."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.envs.pixels import needs_channel_axis

NORMALIZATION = "observation_normalization"


def normalization_of(env: VecNormalize) -> dict[str, Any]:
    """Not the wrapper itself: once loaded, it could not be saved again."""
    return {name: getattr(env, name) for name in ("obs_rms", "epsilon", "clip_obs")}


def keep_normalization(model: BaseAlgorithm) -> None:
    """Make every file that `model` saves hold the statistics of its `VecNormalize`, as they are then."""
    env = model.get_vec_normalize_env()
    if env is not None:
        setattr(model, NORMALIZATION, normalization_of(env) if env.norm_obs else None)


def _normalized(obs: Any, obs_rms: Any, epsilon: float, clip_obs: float) -> Any:
    """What `VecNormalize.normalize_obs` returns."""
    if isinstance(obs_rms, dict):
        return obs | {key: _normalized(obs[key], each, epsilon, clip_obs) for key, each in obs_rms.items()}
    scaled = (obs - obs_rms.mean) / np.sqrt(obs_rms.var + epsilon)
    return np.clip(scaled, -clip_obs, clip_obs).astype(np.float32)


class SavedPolicy:
    """The policy, with the exploration rate and normalization that are among its model's `attributes`."""

    ATTRIBUTES = ("num_timesteps", "exploration_rate", NORMALIZATION)

    def __init__(self, name: str, policy: BasePolicy, attributes: dict[str, Any]) -> None:
        self.name = name
        self.steps = attributes.get("num_timesteps") or 0
        self._policy = policy
        self._normalization = attributes.get(NORMALIZATION)
        self._exploration_rate = attributes.get("exploration_rate") or 0.0

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "SavedPolicy":
        """Acts as `model` would if it were saved now and opened."""
        return cls("The model", model.policy, vars(model))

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
