"""Fits an SB3 model to MLPro's spaces: builds it if it is unfinished, and checks it if it is not."""

from typing import Any

import numpy as np
from gymnasium import spaces
from mlpro.bf.math import Element, Set
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.her import HerReplayBuffer

from replaybank.adapters.mlpro import spaces as convert
from replaybank.adapters.mlpro.envs import DummyEnv
from replaybank.agent.learners import build_networks

GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


def read_goal(goal: Any, observation_space: Set) -> np.ndarray:
    """The state to reach: a number for each dimension, or one for all."""
    size = observation_space.get_num_dim()
    values = np.array(goal.get_values() if isinstance(goal, Element) else goal, dtype=float).ravel()
    if values.size not in (1, size):
        raise ValueError(
            f"p_desired_goals has {values.size} values, but a goal is a state, which has {size}. "
            "Give one value for each dimension of the observation space."
        )
    return np.resize(values, size)


def fit_model(model: Any, observation_space: Set, action_space: Set, has_goal: bool) -> None:
    buffer_class = getattr(model, "replay_buffer_class", None) or object
    if issubclass(buffer_class, HerReplayBuffer) and not has_goal:
        raise ValueError("HER needs a goal. Pass the state to reach as p_desired_goals.")
    actions = convert.action_space(action_space)
    box = convert.observation_box(observation_space)
    if not hasattr(model, "policy"):
        _check_algorithm(model, actions, has_goal)
        observations = spaces.Dict(dict.fromkeys(GOAL_KEYS, box)) if has_goal else observation_space
        build_networks(model, DummyVecEnv([lambda: DummyEnv(observations, actions)]))
    _check_observations(model.observation_space, box, has_goal)
    _check_actions(model.action_space, actions)


def _check_algorithm(model: Any, actions: spaces.Space, has_goal: bool) -> None:
    """What SB3 checks when it is given an environment."""
    name = type(model).__name__
    if isinstance(model, OffPolicyAlgorithm):
        needed = spaces.Discrete if hasattr(model, "exploration_rate") else spaces.Box
        if not isinstance(actions, needed):
            raise ValueError(
                f"{name} needs a {needed.__name__} action space, but MLPro's converts to {actions}. "
                "Choose an algorithm that supports it, such as PPO."
            )
    if has_goal and model.policy_class in (
        model.policy_aliases.get(key) for key in ("MlpPolicy", "CnnPolicy")
    ):
        raise ValueError(
            f'With p_desired_goals, observations are a Dict. Build {name} with "MultiInputPolicy".'
        )


def _check_observations(space: spaces.Space, box: spaces.Box, has_goal: bool) -> None:
    parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    if set(parts) != (set(GOAL_KEYS) if has_goal else {""}):
        raise ValueError(
            f"The model observes {space}. It needs a Dict of {', '.join(GOAL_KEYS)} if p_desired_goals is "
            "given, and a single array if it is not."
        )
    if any(np.prod(part.shape or ()) != box.shape[0] for part in parts.values()):
        raise ValueError(
            f"The model observes {space}, but the MLPro observation space has {box.shape[0]} dimensions. "
            "Build the model on DummyEnv(p_observation_space, p_action_space)."
        )


def _check_actions(space: spaces.Space, allowed: spaces.Space) -> None:
    if (
        isinstance(space, spaces.Box)
        and isinstance(allowed, spaces.Box)
        and space.low.size == allowed.low.size
    ):
        fits = all(allowed.contains(end.astype(np.float32).ravel()) for end in (space.low, space.high))
    else:
        fits = space == allowed
    if not fits:
        raise ValueError(
            f"The model acts in {space}, but the MLPro action space converts to {allowed}. "
            "Build the model on DummyEnv(p_observation_space, p_action_space)."
        )
