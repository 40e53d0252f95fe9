"""Catch, a game that an agent can learn from its pixels in a minute on a CPU.

Importing this file registers `Catch-v0`, so in this folder the id `catch:Catch-v0` finds it.
"""

import gymnasium as gym
import numpy as np

CELLS, CELL_PIXELS, BALLS = 7, 12, 10
BALL_COLOUR, PADDLE_COLOUR = (255, 200, 40), (70, 170, 255)


class Catch(gym.Env):
    """A ball falls one row a step, and the paddle moves left, stays or moves right. A catch earns 1.

    Every ball can be reached, so perfect play scores 10. Random play scores about 1.4.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.observation_space = gym.spaces.MultiDiscrete([CELLS] * 3)
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle = CELLS // 2
        self._drop_ball()
        return self._observe(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + int(action) - 1, 0), CELLS - 1)
        self.row += 1
        caught = self.row == CELLS - 1 and self.column == self.paddle
        if self.row == CELLS - 1:
            self._drop_ball()
        return self._observe(), float(caught), False, False, {}

    def render(self):
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[self.row, self.column] = BALL_COLOUR
        cells[-1, self.paddle] = PADDLE_COLOUR
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)

    def _drop_ball(self):
        self.row, self.column = 0, int(self.np_random.integers(CELLS))

    def _observe(self):
        return np.array([self.row, self.column, self.paddle])


gym.register("Catch-v0", Catch, max_episode_steps=BALLS * (CELLS - 1))
