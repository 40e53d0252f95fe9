"""Tiny environments whose observations say where they came from."""

import sys
from types import SimpleNamespace

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

# Workers then need not import this module, which only pytest is sure to find.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Counter(gym.Env):
    """Shows (episode, step) in one array that it reuses, and pays 2 a step. Action 1 raises."""

    def __init__(self, length=3, times_out=False):
        self.observation_space, self.action_space = Box(0, 255, (2,), np.uint8), Discrete(2)
        self.length, self.times_out = length, times_out
        self.screen = np.zeros(2, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.screen[:] = self.screen[0] + 1, 0
        return self.screen, {"fresh": True}

    def step(self, action):
        if action == 1:
            raise ZeroDivisionError("the cartridge melted")
        self.screen[1] += 1
        ended = bool(self.screen[1] == self.length)
        info = {"step": int(self.screen[1])}
        return self.screen, 2.0, ended and not self.times_out, ended and self.times_out, info


class Noise(gym.Env):
    """A random picture and vector, in episodes of three steps that score 3."""

    def __init__(self):
        self.observation_space = Dict(image=Box(0, 255, (6, 8, 3), np.uint8), vector=Box(0, 1, (2,)))
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        assert np.shape(action) == ()
        self.steps += 1
        return self.look(), 1.0, self.steps == 3, False, {"level": 7}

    def look(self):
        image = self.np_random.integers(256, size=(6, 8, 3), dtype=np.uint8)
        return {"vector": self.np_random.random(2, dtype=np.float32), "image": image}


class Cartridge(gym.Env):
    """Looks like an Atari game. Its reused frame is (game, 100 - frame); `lengths` are its games' frames."""

    def __init__(self, lengths, loses_life_at=None):
        self.observation_space, self.action_space = Box(0, 255, (2,), np.uint8), Discrete(3)
        self.lengths, self.loses_life_at = lengths, loses_life_at
        self.ale = SimpleNamespace(lives=lambda: 2 if self.frame < (loses_life_at or 100) else 1)
        self.game, self.actions = 0, []
        self.screen = np.zeros(2, np.uint8)

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "RIGHT"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game, self.frame = self.game + 1, 0
        self.screen[:] = self.game, 100
        return self.screen, {}

    def step(self, action):
        assert self.frame < self.lengths[self.game - 1], "stepped after game over"
        self.frame += 1
        self.actions.append(action)
        self.screen[1] -= 1
        return self.screen, 3.0, self.frame == self.lengths[self.game - 1], False, {}
