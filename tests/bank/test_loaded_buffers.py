"""What `Bank.load` makes of an SB3 buffer is an ordinary bank."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env

import replaybank
from replaybank import Bank, CompressedReplayBuffer
from tests.bank import twin


class Taken(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


def each_way(buffer, folder):
    buffer.save(folder / "buffer")
    buffer.bank.save(folder / "bank")
    return (
        Bank.load(folder / "buffer"),
        replaybank.load(folder / "bank"),
        pickle.loads(pickle.dumps(buffer.bank)),
    )


def test_its_actions_are_the_environments_and_mix_with_new_ones(tmp_path):
    env = Taken(gym.make("Pendulum-v1"))
    model = SAC(
        "MlpPolicy", env, buffer_size=99, gamma=0.9, replay_buffer_class=CompressedReplayBuffer, seed=0
    )
    model.learn(50)
    expected = np.array([*env.actions, [1.5]], np.float32)
    for bank in each_way(model.replay_buffer, tmp_path):
        bank.add_episode(np.eye(2, 3), [[1.5]], [0], terminated=True)
        for each in (bank, bank.copy(), pickle.loads(pickle.dumps(bank))):
            assert twin.same(each.get(each.ids).action, expected) and each.gamma == 0.9


@pytest.mark.parametrize("steps", [30, 130])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_one_that_saved_memory_can_be_added_to_and_saved(tmp_path, steps, n_envs):
    buffer = (
        DQN(
            "MlpPolicy",
            make_vec_env("CartPole-v1", n_envs),
            buffer_size=80,
            learning_starts=999,
            optimize_memory_usage=True,
            replay_buffer_class=CompressedReplayBuffer,
            replay_buffer_kwargs={"handle_timeout_termination": False},
            seed=0,
        )
        .learn(steps)
        .replay_buffer
    )
    kept = buffer.bank.ids[3:]
    before = buffer.bank.get(kept)
    obs = np.arange(16, dtype=np.float32).reshape(4, 4)
    for bank in each_way(buffer, tmp_path):
        ids = bank.add_episode(obs, [0, 1, 0], [0, 0, 0], terminated=True)
        bank.save(tmp_path / "again")
        for each in (bank, Bank.load(tmp_path / "again")):
            assert twin.same(tuple(each.get(kept)), tuple(before))
            assert twin.same((each.get(ids).obs, each.get(ids).next_obs), (obs[:-1], obs[1:]))


def test_making_a_new_object_is_refused_on_an_old_one(tmp_path):
    env = gym.make("CartPole-v1")
    bank = Bank.for_env(env, 10)
    buffer = CompressedReplayBuffer(10, env.observation_space, env.action_space)
    bank.save(tmp_path / "bank")
    calls = {
        "Bank.load": lambda: bank.load(tmp_path / "bank"),
        "Bank.open": lambda: bank.open(tmp_path),
        "Bank.concatenate": lambda: bank.concatenate([bank]),
        "CompressedReplayBuffer.from_bank": lambda: buffer.from_bank(bank),
        "CompressedReplayBuffer.open": lambda: buffer.open(tmp_path),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"new = {name}"):
            call()
