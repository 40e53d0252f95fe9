"""Tiny environments whose observations hold their step number, and policies that follow a script."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv


class Counter(gym.Env):
    """Observes (its name, the episode, the step), and ends after `length` steps, or never if that is None."""

    def __init__(self, length=5, name=0, reward=1.0, timeout=False, action_space=None):
        self.observation_space = spaces.Box(0, 1e6, (3,), np.float32)
        self.action_space = action_space or spaces.Discrete(3)
        self.length, self.name, self.reward, self.timeout = length, name, reward, timeout
        self.episode, self.t = -1, 0
        self.actions = []
        self.closed = False

    def observe(self):
        return np.array([self.name, self.episode, self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        over = self.t == self.length
        return self.observe(), self.reward, over and not self.timeout, over and self.timeout, {}

    def close(self):
        self.closed = True


class Lives(Counter):
    """Three lives of 5 steps, with 10 points a step, and enough of an emulator for `EpisodicLifeEnv`."""

    def __init__(self, length=15):
        super().__init__(length, reward=10.0)
        self.ale = SimpleNamespace(lives=lambda: max(3 - self.t // 5, 0 if self.length else 1))

    def step(self, action):
        return *super().step(action)[:4], {"lives": self.ale.lives()}


class Picture(Counter):
    """A channel-last image whose first row starts with the name, the episode and the step."""

    def __init__(self, *args, shape=(6, 8, 1), **kwargs):
        super().__init__(*args, **kwargs)
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def observe(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        image[0, :3, 0] = self.name, self.episode, self.t
        return image


class Goals(Counter):
    """A `Dict` observation that HER accepts."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, self.observation_space))

    def observe(self):
        state = super().observe()
        return {"observation": state, "achieved_goal": state, "desired_goal": np.zeros_like(state)}

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(axis=-1).astype(np.float32)


class Masked(Counter):
    """Allows one action at each step: the step number modulo 3."""

    def action_masks(self):
        return np.arange(3) == self.t % 3


class Constant:
    """A policy that always takes one action."""

    def __init__(self, action=0):
        self.action = action

    def predict(self, obs, state=None, episode_start=None, deterministic=False):
        return np.array([self.action] * len(episode_start)), None


def vector(*envs, monitor=True):
    return DummyVecEnv([partial(Monitor if monitor else gym.Wrapper, env) for env in envs])


def buffer_for(env, cls=ReplayBuffer, size=1000, n_envs=None, **kwargs):
    spaces_ = env.observation_space, env.action_space
    return cls(size, *spaces_, device="cpu", n_envs=n_envs or env.num_envs, **kwargs)
