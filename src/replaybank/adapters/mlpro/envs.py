"""The Gymnasium and SB3 environments that a model needs when MLPro owns the real one."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from mlpro.bf.math import Set
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from replaybank.adapters.mlpro import spaces as convert


class DummyEnv(gym.Env):
    """Holds the spaces for building an SB3 model, and the goal reward for HER. It cannot be stepped.

    :param p_observation_space: A Gymnasium or MLPro space.
    :param p_action_space: A Gymnasium or MLPro space.
    :raises ValueError: If an MLPro space cannot be converted. The message names the dimension.

    Example::

        model = PPO("MlpPolicy", DummyEnv(states, actions))
    """

    def __init__(self, p_observation_space: Any = None, p_action_space: Any = None) -> None:
        observations = p_observation_space
        actions = p_action_space
        self.observation_space = (
            convert.observation_space(observations) if isinstance(observations, Set) else observations
        )
        self.action_space = convert.action_space(actions) if isinstance(actions, Set) else actions

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the environment's generator and its spaces.

        :param seed: The seed, or None for a random one.
        :returns: A list that holds `seed`.
        """
        super().reset(seed=seed)
        for space in (self.observation_space, self.action_space):
            if space is not None:
                space.seed(seed)
        return [seed]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """An arbitrary observation, for wrappers that ask for one."""
        super().reset(seed=seed)
        return None if self.observation_space is None else self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        raise RuntimeError(
            "DummyEnv only holds spaces and cannot be stepped. Train the model through WrPolicySB32MLPro "
            "or StepAgent, not with learn()."
        )

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, _info: Any) -> np.ndarray | np.floating:
        """The reward that HER needs, for one pair of goals or a batch.

        :param achieved_goal: The state that was reached.
        :param desired_goal: The state that was to be reached.
        :param _info: Not used.
        :returns: 0 where the goals are equal, and -1 elsewhere.
        """
        equal = np.atleast_1d(np.equal(achieved_goal, desired_goal))
        space = self.observation_space
        goal = space.spaces.get("desired_goal") if isinstance(space, spaces.Dict) else None
        goal_axes = max(len(goal.shape or ()), 1) if goal is not None else 1
        return equal.all(axis=tuple(range(-goal_axes, 0))).astype(np.float32) - np.float32(1)


class VecExtractDictObs(VecEnvWrapper):
    """Returns one entry of a `Dict` observation, in `terminal_observation` too.

    :param venv: An SB3 vector with `Dict` observations.
    :param observation_space: The space to declare. The default is the entry's.
    :param action_space: The space to declare. The default is the vector's.
    :param key: The entry.
    :raises ValueError: If the observation has no such entry.

    Example::

        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.envs import SimpleMultiObsEnv

        env = VecExtractDictObs(make_vec_env(SimpleMultiObsEnv), key="img")
    """

    def __init__(
        self,
        venv: VecEnv,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        *,
        key: str = "observation",
    ) -> None:
        inner = venv.observation_space
        if not isinstance(inner, spaces.Dict) or key not in inner.spaces:
            raise ValueError(
                f"The observation space {inner} has no entry {key!r}. Pass one of its keys as key=."
            )
        self.key = key
        super().__init__(venv, inner[key] if observation_space is None else observation_space, action_space)

    def reset(self) -> np.ndarray:
        obs: Any = self.venv.reset()
        return obs[self.key]

    def step_wait(self) -> VecEnvStepReturn:
        obs: Any
        obs, rewards, dones, infos = self.venv.step_wait()
        return obs[self.key], rewards, dones, [self._extract_terminal(info) for info in infos]

    def _extract_terminal(self, info: dict[str, Any]) -> dict[str, Any]:
        terminal = info.get("terminal_observation")
        return info if terminal is None else info | {"terminal_observation": terminal[self.key]}
