"""What `Bank.for_env` reads from environments of other libraries."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import batch_space

from replaybank import Bank


class Simulator(gym.Env):
    """Laid out as Isaac Lab's environments are: a `gym.Env` whose spaces and tensors are batched."""

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (2,)))
        self.single_action_space = spaces.Box(-1, 1, (3,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.clock = torch.zeros(num_envs)

    def observe(self):
        return {"policy": torch.stack([torch.arange(self.num_envs), self.clock], 1)}

    def reset(self, *, seed=None, options=None):
        self.clock[:] = 0
        return self.observe(), {}

    def step(self, action):
        self.clock += 1
        terminated = self.clock > torch.arange(self.num_envs) + 1
        self.clock[terminated] = 0
        return self.observe(), torch.ones(self.num_envs), terminated, torch.zeros_like(terminated), {}


def made(num_envs):
    env = gym.make(EnvSpec("Simulator-v0", Simulator, disable_env_checker=True), num_envs=num_envs)
    assert not hasattr(env, "num_envs")
    return env


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("make", [made, Simulator])
def test_a_batched_simulator_is_a_vector(make, num_envs):
    env = make(num_envs)
    with pytest.raises(ValueError, match="autoreset must say"):
        Bank.for_env(env, 99)
    bank = Bank.for_env(env, 99, autoreset="no_final_obs")
    assert bank.n_envs == num_envs
    assert bank.observation_space == env.unwrapped.single_observation_space
    assert bank.action_space == env.unwrapped.single_action_space
    obs, _ = env.reset()
    for _ in range(12):
        action = torch.zeros(num_envs, 3)
        next_obs, *outcome = env.step(action)
        bank.add(obs, action, outcome[0], next_obs, *outcome[1:])
        obs = next_obs
    lengths = {(int(episode.obs[0]["policy"][0]), len(episode)) for episode in bank.episodes}
    assert lengths == {(env, env + 2) for env in range(num_envs)}


def test_a_wrapper_that_presents_a_vector_of_one_as_an_environment_is_believed():
    env = gym.Wrapper(Simulator(1))
    env.observation_space = env.unwrapped.single_observation_space
    env.action_space = env.unwrapped.single_action_space
    assert Bank.for_env(env, 9).n_envs is None


class Functional:
    """As gymnax's `Environment`, its spaces are functions of its parameters."""

    default_params = None

    def observation_space(self, params): ...

    def action_space(self, params): ...


def test_a_gymnax_environment_is_named_with_what_to_pass():
    with pytest.raises(ValueError, match=r"Functional is a gymnax environment.*GymnaxToGymWrapper"):
        Bank.for_env(Functional(), 9)
    with pytest.raises(ValueError, match="not a tuple"):  # which is what `gymnax.make` returns
        Bank.for_env((Functional(), None), 9)
