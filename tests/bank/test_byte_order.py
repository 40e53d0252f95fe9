"""Spaces and values in the other byte order, as cameras and HDF5 files give them, keep their values."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

import replaybank
from replaybank import Bank, Chunk, CompressedReplayBuffer, CompressedRolloutBuffer


def swapped(code):
    return np.dtype(code).newbyteorder()


def frames(shape, dtype):
    return np.random.default_rng(0).integers(0, 1000, (7, *shape)).astype(dtype)


@pytest.mark.parametrize("shape", [(3,), (32, 32), (32, 32, 3)])
@pytest.mark.parametrize("code", ["u2", "f4"])
@pytest.mark.parametrize(
    ("of_space", "of_values"), [(swapped, swapped), (swapped, np.dtype), (np.dtype, swapped)]
)
def test_a_bank_gives_the_same_values_by_every_way_in_and_out(tmp_path, shape, code, of_space, of_values):
    def new_bank(dtype):
        space = gym.spaces.Box(0, 1000, shape, dtype)
        return Bank(30, space, gym.spaces.Dict(push=space), fields={"seen": space})

    bank, obs, zeros = new_bank(of_space(code)), frames(shape, of_values(code)), np.zeros(6, swapped("f8"))
    recorder = new_bank(code).recorder()
    for step in range(6):
        for each in (bank, recorder):
            each.add(obs[step], {"push": obs[step]}, 0, obs[step + 1], False, False, seen=obs[step])
    bank.extend(obs[:-1], {"push": obs[:-1]}, zeros, obs[1:], zeros, zeros, seen=obs[:-1])
    bank.add_episode(obs, {"push": obs[:-1]}, zeros, terminated=True, seen=obs[:-1])
    bank.add_chunk(Chunk.from_bytes(recorder.take().to_bytes()))
    bank.update(bank.ids[:6].astype(swapped("i8")), seen=obs[:-1])
    bank.save(tmp_path / "bank")
    joined = Bank.concatenate([bank, new_bank(code)])
    for each in (
        bank,
        Bank.load(tmp_path / "bank"),
        pickle.loads(pickle.dumps(bank)),
        joined,
        bank.on("cpu"),
    ):
        batch = each.get(each.ids)
        for array in (batch.obs, batch.action["push"], batch.fields["seen"]):
            assert array.tolist() == 4 * obs[:-1].tolist()
        assert batch.next_obs.tolist() == 4 * obs[1:].tolist()


@pytest.mark.parametrize("shape", [(3,), (32, 32)])
def test_the_sb3_buffers_do_too(tmp_path, shape):
    spaces = gym.spaces.Box(0, 1000, shape, swapped("i2")), gym.spaces.Box(-1, 1, (1,), swapped("f4"))
    obs, action = frames(shape, swapped("i2")), np.array([[0.25]], swapped("f4"))
    buffer, rollout = CompressedReplayBuffer(9, *spaces, "cpu"), CompressedRolloutBuffer(1, *spaces, "cpu")
    buffer.add(obs[:1], obs[1:2], action, np.zeros(1), np.zeros(1), [{}])
    buffer.save(tmp_path / "buffer")
    rollout.add(obs[:1], action, np.zeros(1), np.zeros(1), torch.zeros(1), torch.zeros(1))
    for batch in (buffer.sample(1), replaybank.load(tmp_path / "buffer").sample(1), next(rollout.get())):
        assert batch.observations.tolist() == obs[:1].tolist() and batch.actions.tolist() == [[0.25]]
