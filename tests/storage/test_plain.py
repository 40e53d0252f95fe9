"""A vector observation is stored once."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from replaybank import Bank, CompressedReplayBuffer
from tests.play import assert_same_samples

STATE = spaces.Box(-np.inf, np.inf, (100,), np.float32)
ACTION = spaces.Discrete(2)


def play(steps, n_envs, length, seed=0):
    """Each step's `obs`, `next_obs` and `done`, in episodes of about this length."""
    rng = np.random.default_rng(seed)
    obs = rng.normal(size=(n_envs, 100)).astype(np.float32)
    for _ in range(steps):
        next_obs, first = rng.normal(size=(2, n_envs, 100)).astype(np.float32)
        done = rng.random(n_envs) < 1 / length
        yield obs, next_obs, done
        obs = np.where(done[:, None], first, next_obs)


def add(bank, obs, next_obs, done):
    zeros = np.zeros(done.shape, int)
    bank.add(obs, zeros, zeros, next_obs, done, zeros)


def assert_holds(bank, steps):
    batch = bank.get(bank.ids)
    for found, side in ((batch.obs, 0), (batch.next_obs, 1)):
        np.testing.assert_array_equal(found, np.concatenate([step[side] for step in steps])[-len(bank) :])


@pytest.mark.parametrize("capacity", [3, 4, 10, None])
@pytest.mark.parametrize("length", [1, 3, 100])
def test_both_sides_come_back_at_every_step(capacity, length):
    bank = Bank(capacity, STATE, ACTION, n_envs=3, autoreset="Disabled")
    steps = []
    for step in play(30, 3, length):
        add(bank, *step)
        steps.append(step)
        assert_holds(bank, steps)
        if len(steps) % 7 == 0:
            bank = pickle.loads(pickle.dumps(bank))


@pytest.mark.parametrize("way", ["add", "extend", "chunks", "copy"])
def test_it_takes_little_over_half_of_two_arrays(way):
    bank = Bank(2000, STATE, ACTION, n_envs=4, autoreset="Disabled")
    steps = list(play(1200, 4, 100))
    recorder = bank.recorder(n_envs=4, autoreset="Disabled")
    for start in range(0, len(steps), 200):
        part = steps[start : start + 200]
        if way == "extend":
            obs, next_obs, done = map(np.stack, zip(*part, strict=True))
            zeros = np.zeros(done.shape, int)
            bank.extend(obs, zeros, zeros, next_obs, done, zeros)
            continue
        for step in part:
            add(recorder if way == "chunks" else bank, *step)
        if way == "chunks":
            bank.add_chunk(recorder.take())
    bank = bank.copy() if way == "copy" else bank
    assert_holds(bank, steps)
    assert bank.nbytes < 0.55 * 2000 * 800


def test_sb3s_arrays_can_still_be_written_to():
    buffers = [cls(400, STATE, ACTION, "cpu", n_envs=2) for cls in (CompressedReplayBuffer, ReplayBuffer)]
    for number, (obs, next_obs, done) in enumerate(play(320, 2, 50)):
        if number == 300:
            assert buffers[0].nbytes < 0.56 * 400 * 800
            assert_same_samples(*buffers)
            for buffer in buffers:
                buffer.observations[::2] *= 2
        for buffer in buffers:
            buffer.add(obs, next_obs, np.zeros(2, int), np.zeros(2), done, [{}, {}])
    assert_same_samples(*buffers)
    np.testing.assert_array_equal(*(buffer.next_observations for buffer in buffers))


def test_a_real_environment():
    envs = gym.make_vec("CartPole-v1", 3)
    bank = Bank.for_env(envs, 500)
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    steps = []
    is_real = np.ones(3, bool)
    for _ in range(400):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        bank.add(obs, action, reward, next_obs, terminated, truncated, info)
        steps.append((obs[is_real], next_obs[is_real]))
        is_real = ~(terminated | truncated)
        obs = next_obs
    assert_holds(bank, steps)
