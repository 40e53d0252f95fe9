"""A `Bank` of what the commands and `warm_up` store gives the actions that the environment took."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import replaybank
from replaybank import Bank
from tests.cli.commands import assert_holds_pendulums_torques, command, saved_buffer
from tests.scripted import buffer_for, vector


def test_collected_play_mixes_with_the_users_own_and_still_trains_sb3():
    assert command("collect", "Pendulum-v1", "--steps", 50, "--seed", 0, "--out", "play") == 0
    collected = Bank.load("play")
    assert_holds_pendulums_torques(collected)
    np.testing.assert_allclose(
        replaybank.load("play").actions[:, 0], collected.get(collected.ids).action / 2, atol=1e-6
    )

    env = gym.make("Pendulum-v1")
    own = Bank.for_env(env, 10)
    obs, _ = env.reset(seed=0)
    action = np.float32([1.5])
    next_obs, reward, terminated, truncated, _ = env.step(action)
    own.add(obs, action, reward, next_obs, terminated, truncated)
    assert_holds_pendulums_torques(Bank.concatenate([collected, own]))


@pytest.mark.parametrize("words", [(), ("--prioritized", "--buffer-directory", "buffer")])
def test_a_runs_checkpoints_and_its_agents_play(words):
    small = "--set", "batch_size=2", "--set", "policy_kwargs.net_arch=[4]", "--set", "gamma=0.9", "--seed", 0
    assert (
        command("train", "Pendulum-v1", *small, *words, "--steps", 20, "--eval-episodes", 0, "--out", "run")
        == 0
    )
    assert command("train", "--resume", "run", "--steps", 30) == 0
    assert command("collect", "--model", "run", "--steps", 30, "--seed", 0, "--out", "play") == 0
    assert saved_buffer("run").bank.gamma == 0.9
    for path in ["play", *Path().glob("run/checkpoints/*/buffer.safetensors"), *words[2:]]:
        assert_holds_pendulums_torques(Bank.load(path))


@pytest.mark.parametrize("scaled_actions", [None, True, False])
def test_a_warm_up_of_a_buffer_that_no_model_built(scaled_actions):
    env = vector(gym.make("Pendulum-v1"))
    buffer = buffer_for(env, replaybank.CompressedReplayBuffer, scaled_actions=scaled_actions)
    replaybank.warm_up(buffer, 1, env, None, warmup_steps=30, seed=0)
    assert_holds_pendulums_torques(buffer.bank)
