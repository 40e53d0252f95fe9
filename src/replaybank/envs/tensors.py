"""`VecPyTorch`: an SB3 vector that takes and returns tensors, and can reset one environment alone."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from replaybank._arguments import whole_number
from replaybank.envs.adapted import AdaptedVecEnv
from replaybank.envs.batches import set_row
from replaybank.schema.tree import mapped

_RESETTABLE_WRAPPERS = (VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage)


class VecPyTorch(VecEnvWrapper):
    """Returns observations, rewards and dones as float32 tensors. Pixels are not rescaled.

    Rewards and dones have shape `(num_envs, 1)`. Infos are unchanged.

    :param venv: An SB3 vector.
    :param device: Where the tensors go.

    Example::

        env = VecPyTorch(replaybank.make_env("PongNoFrameskip-v4", 1), "cpu")
    """

    def __init__(self, venv: VecEnv, device: torch.device | str) -> None:
        super().__init__(venv)
        self.device = torch.device(device)
        self._observations: Any = None

    def reset(self) -> Any:
        self._observations = self.venv.reset()
        return mapped(self._to_tensor, self._observations)

    def reset_single_env(self, env_id: int) -> Any:
        """Reset one environment and leave the others as they are.

        :param env_id: The environment's index.
        :returns: The observations of all environments.
        :raises TypeError: If the vector has a wrapper other than SB3's `VecFrameStack`, `VecMonitor`,
            `VecNormalize` and `VecTransposeImage`.

        Example::

            env.reset()
            observations = env.reset_single_env(0)
        """
        if whole_number("env_id", env_id, low=0) >= self.num_envs:
            raise ValueError(f"env_id must be below num_envs={self.num_envs}, not {env_id}.")
        if self._observations is None:
            raise RuntimeError("Call reset() before reset_single_env().")
        first = _reset_one(self.venv, int(env_id))
        self._observations = mapped(np.array, self._observations)
        set_row(self._observations, env_id, first)
        return mapped(self._to_tensor, self._observations)

    def step_async(self, actions: torch.Tensor | np.ndarray) -> None:
        if isinstance(actions, torch.Tensor):
            actions = actions.detach().cpu().numpy()
        if self.action_space.shape == ():  # Policies give discrete actions as a column.
            actions = np.reshape(actions, self.num_envs)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        self._observations, rewards, dones, infos = self.venv.step_wait()
        observations = mapped(self._to_tensor, self._observations)
        return observations, self._to_tensor(rewards[:, None]), self._to_tensor(dones[:, None]), infos

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        # Always a copy, made after the transfer so that bytes, not floats, cross to the device.
        return torch.as_tensor(array, device=self.device).to(torch.float32, copy=True)


def _reset_one(venv: VecEnv, index: int) -> Any:
    """Reset one environment and each wrapper's state for it, and return its observation."""
    if isinstance(venv, AdaptedVecEnv):
        return venv.reset_single_env(index)
    if not isinstance(venv, VecEnvWrapper):
        observation, _ = venv.env_method("reset", indices=index)[0]
        space = venv.observation_space
        return {key: observation[key] for key in space} if isinstance(space, Dict) else observation
    if not isinstance(venv, _RESETTABLE_WRAPPERS):
        known = ", ".join(wrapper.__name__ for wrapper in _RESETTABLE_WRAPPERS)
        raise TypeError(
            f"reset_single_env cannot reset the state of {type(venv).__name__} for one environment. "
            f"It knows {known}; apply other wrappers to the single environments."
        )
    observation = _reset_one(venv.venv, index)
    if isinstance(venv, VecFrameStack):
        return _restart_stack(venv.stacked_obs, index, observation)
    if isinstance(venv, VecTransposeImage):
        return venv.transpose_observations(observation)
    if isinstance(venv, VecNormalize):
        venv.returns[index] = 0
        set_row(venv.old_obs, index, observation)
        return venv.normalize_obs(observation)
    venv.episode_returns[index] = venv.episode_lengths[index] = 0
    return observation


def _restart_stack(stacks: StackedObservations, index: int, frame: Any) -> Any:
    if isinstance(frame, dict):
        return {key: _restart_stack(stacks.sub_stacked_observations[key], index, frame[key]) for key in frame}
    blanks = [np.zeros_like(frame)] * (stacks.n_stack - 1)
    stacks.stacked_obs[index] = stack = np.concatenate([*blanks, frame], axis=stacks.repeat_axis)
    return stack
