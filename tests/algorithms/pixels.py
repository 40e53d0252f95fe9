"""A small game of stacked frames, large enough to be compressed, and networks small enough to be quick."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

SIDE, DEPTH = 12, 4


class Chase(gym.Env):
    """A dot runs along a row towards a goal. Episodes end there, or time out after 7 steps."""

    def __init__(self, continuous=False, keyed=False):
        stack = spaces.Box(0, 255, (DEPTH, SIDE, SIDE), np.uint8)
        place = spaces.Box(0, SIDE, (1,), np.float32)
        keys = {"observation": stack, "achieved_goal": place, "desired_goal": place}
        self.observation_space = spaces.Dict(keys) if keyed else stack
        self.action_space = spaces.Box(-2, 2, (1,), np.float32) if continuous else spaces.Discrete(3)
        self.continuous, self.keyed = continuous, keyed

    def observe(self):
        frame = np.zeros((1, SIDE, SIDE), np.uint8)
        frame[0, self.t, self.x], frame[0, -1, self.goal] = 255, 128
        self.stack = np.concatenate([self.stack[1:], frame])
        if not self.keyed:
            return self.stack
        achieved, desired = np.float32([[self.x], [self.goal]])
        return {"observation": self.stack, "achieved_goal": achieved, "desired_goal": desired}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x, self.goal = 0, 5, int(self.np_random.choice([3, 4, 6, 7]))
        self.stack = np.zeros((DEPTH, SIDE, SIDE), np.uint8)
        return self.observe(), {}

    def step(self, action):
        move = round(float(action[0])) if self.continuous else int(action) - 1
        self.t, self.x = self.t + 1, min(max(self.x + move, 0), SIDE - 1)
        won = self.x == self.goal
        return self.observe(), 1 - 0.3 * abs(self.x - self.goal), won, self.t == 7 and not won, {}

    def compute_reward(self, achieved, desired, info):
        return 1 - 0.3 * np.abs(achieved - desired)[..., 0]

    def action_masks(self):
        return np.arange(3) != self.t % 3


class Flat(FlattenExtractor):
    """Every pixel goes straight to the first layer, whatever the keys."""

    def __init__(self, observation_space):
        super().__init__(observation_space)

    def forward(self, obs):
        parts = [obs[key] for key in sorted(obs)] if isinstance(obs, dict) else [obs]
        return th.cat([self.flatten(part) for part in parts], dim=1)


def chase(n_envs=1, **kwargs):
    return DummyVecEnv([lambda: Monitor(Chase(**kwargs))] * n_envs)


def build(algorithm, env, policy_kwargs=None, **kwargs):
    policy = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Cnn"
    policy += "LstmPolicy" if "Recurrent" in algorithm.__name__ else "Policy"
    if algorithm.__name__ == "CrossQ":
        policy = "MlpPolicy"
    tiny = {"features_extractor_class": Flat, "net_arch": [8]} | (policy_kwargs or {})
    return algorithm(policy, env, policy_kwargs=tiny, seed=0, device="cpu", **kwargs)


def weights(model):
    return th.cat([value.flatten().double() for value in model.policy.state_dict().values()])
