"""Actions and rewards that are kept in narrow types are drawn and given as SB3 does."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from replaybank import CompressedReplayBuffer
from tests.play import Play, assert_same_samples

ACTIONS = [
    spaces.Discrete(200),
    spaces.Discrete(100, start=-50),
    spaces.Discrete(40_000, start=-20_000),
    spaces.MultiDiscrete([3, 300]),
    spaces.MultiBinary(3),
    spaces.Box(-1, 1, (2, 2), np.float64),
]


def pair(play, size):
    return [play.build(cls, size) for cls in (CompressedReplayBuffer, ReplayBuffer)]


@pytest.mark.parametrize("n_envs", [1, 3, 4])
@pytest.mark.parametrize("actions", ACTIONS, ids=str)
def test_at_every_size_of_the_ring(actions, n_envs):
    play = Play(n_envs=n_envs)
    play.action_space = actions
    buffers = pair(play, 9 * n_envs)
    actions.seed(0)
    for step in range(20):
        obs, next_obs, _, reward, *rest = play.step()
        action = np.array([actions.sample() for _ in range(n_envs)])
        for buffer in buffers:  # whole rewards are kept in one byte, until the first that is not
            buffer.add(obs, next_obs, action, reward.round() + 0.0 if step < 12 else reward, *rest)
        assert_same_samples(*buffers, 16, seed=step)


def test_it_follows_a_new_global_generator_and_replaced_arrays():
    buffers, before = pair(play := Play(n_envs=2), 40), np.random.get_bit_generator()
    play.fill(15, *buffers)
    assert_same_samples(*buffers)
    try:
        np.random.set_bit_generator(np.random.PCG64(0))
        assert_same_samples(*buffers)
    finally:
        np.random.set_bit_generator(before)
    for buffer in buffers:
        buffer.actions, buffer.rewards = buffer.actions[::-1].astype(np.int32), buffer.rewards + 1
    assert_same_samples(*buffers)
    for buffer in buffers:
        buffer.reset()
    play.fill(3, *buffers)
    assert_same_samples(*buffers)
    for buffer in buffers:
        buffer.dones[:] = 0.5
    assert_same_samples(*buffers)
