"""Copies of a model for workers: how they are sent, how they are updated, and how they explore."""

import copy
import io
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.collection.step import Observations

_LEFT_BEHIND = ("env", "replay_buffer", "rollout_buffer", "_vec_normalize_env", "_logger")


class _ActingPickler(cloudpickle.Pickler):
    """Moves tensors to the CPU, and leaves out optimisers, which are twice the size of their networks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, th.optim.Optimizer):
            return type(None), ()
        if isinstance(value, th.device):
            return th.device, ("cpu",)
        if type(value) is th.Tensor:
            return value.detach().cpu().__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
        return super().reducer_override(value)


def normalization_of(model: Any) -> VecNormalize | None:
    return model.get_vec_normalize_env() if isinstance(model, BaseAlgorithm) else None


def statistics_of(model: Any) -> Any:
    """The statistics with which the model's observations are normalised, if they are."""
    normalize = normalization_of(model)
    return normalize.obs_rms if normalize is not None and normalize.norm_obs else None


def pack_model(model: Any) -> np.ndarray:
    """A pickle of all that `model` needs in order to act. Ray hands an array over without copying it."""
    statistics = statistics_of(model)
    if isinstance(model, BaseAlgorithm):
        model = copy.copy(model)
        vars(model).update(dict.fromkeys(vars(model).keys() & _LEFT_BEHIND))
    file = io.BytesIO()
    _ActingPickler(file).dump((model, statistics))
    return np.frombuffer(file.getbuffer(), np.uint8)


@dataclass(frozen=True)
class Weights:
    """What has changed in a model that is being trained."""

    version: int
    arrays: dict[str, np.ndarray]
    statistics: Any

    @classmethod
    def of(cls, model: Any) -> "Weights":
        arrays = {
            name: tensor.cpu().numpy()
            for name, tensor in model.policy.state_dict().items()
            if not name.partition(".")[0].endswith("_target")  # target networks never act
        }
        return cls(model.num_timesteps, arrays, statistics_of(model))

    def load_into(self, model: Any) -> None:
        model.policy.load_state_dict({name: th.tensor(a) for name, a in self.arrays.items()}, strict=False)


class Explorer:
    """Acts as an off-policy model does in `learn()`: at random at first, then with its own kind of noise.

    Set `model.num_timesteps` to the chunk's first step, and the schedules follow from there.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._rollout_steps = self._rollout_episodes = 0

    def predict(
        self, obs: Observations, state: None, episode_start: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, None]:
        model = self.model
        if model.action_noise is not None and episode_start.any():
            ended = np.flatnonzero(episode_start).tolist()
            model.action_noise.reset(**({"indices": ended} if model.n_envs > 1 else {}))
        if model.use_sde:
            self._renew_state_dependent_noise(episode_start)
        if hasattr(model, "exploration_schedule"):
            model.exploration_rate = model.exploration_schedule(
                1 - model.num_timesteps / model._total_timesteps
            )
        model._last_obs = obs
        actions, _ = model._sample_action(model.learning_starts, model.action_noise, model.n_envs)
        model.num_timesteps += model.n_envs
        return actions, None

    def _renew_state_dependent_noise(self, episode_start: np.ndarray) -> None:
        """SB3 draws it anew at the start of each rollout, and every `sde_sample_freq` steps within one."""
        model = self.model
        (frequency, unit) = self.model.train_freq
        self._rollout_episodes += int(episode_start.any() and self._rollout_steps > 0)
        if (self._rollout_steps if unit == TrainFrequencyUnit.STEP else self._rollout_episodes) >= frequency:
            self._rollout_steps = self._rollout_episodes = 0
        period = model.sde_sample_freq
        if self._rollout_steps == 0 or (period > 0 and self._rollout_steps % period == 0):
            model.actor.reset_noise(model.n_envs)
        self._rollout_steps += 1
