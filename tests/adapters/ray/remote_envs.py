"""Environments that workers import: they say where they run, or fail on purpose."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.scripted import Counter, Goals


class Traced(gym.Env):
    """Observes (its worker, its process, that process's step count), then noise from its seed.

    The noise makes a run too large for Ray to send inline, so that a run can be lost with its node.
    A game scores 1 a step, and lasts 2 or 50 steps as its seed decides.
    """

    observation_space = spaces.Box(0, 2**24, (1024,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, index_col_worker=0):
        self.worker, self.count = index_col_worker, 0

    def observe(self):
        obs = self.np_random.random(1024, np.float32)
        obs[:3] = self.worker, os.getpid(), self.count
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice([2, 50])
        return self.observe(), {}

    def step(self, action):
        self.count, self.left = self.count + 1, self.left - 1
        return self.observe(), 1.0, self.left == 0, False, {"pid": os.getpid(), "parent": os.getppid()}


class Breaks(Counter):
    """Action 1 raises, and action 2 takes the process down."""

    def step(self, action):
        if action == 1:
            raise ZeroDivisionError("the joystick fell off")
        if action == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def normalized_goals():
    """Two environments with `Dict` observations, continuous actions in [-2, 2], and timeouts."""

    def build():
        return Goals(7, reward=3.0, timeout=True, action_space=spaces.Box(-2, 2, (1,), np.float32))

    return VecNormalize(DummyVecEnv([build, build]))


def needs_home(home):
    assert os.environ["HOME"] == home
    return Counter()
