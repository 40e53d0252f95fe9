import pickle
import tracemalloc

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from replaybank import CompressedDictRolloutBuffer, CompressedRolloutBuffer, compress_rollouts
from tests.play import DictPlay, Play, assert_same


def rollout_step(play):
    obs, _, actions, rewards, dones, _ = play.step()
    value, log_prob = th.tensor(play.rng.normal(size=(2, play.n_envs, 1)), dtype=th.float32)
    return obs, actions, rewards, dones, value, log_prob[:, 0]


def roll(play, steps, *buffers):
    for _ in range(steps):
        step = rollout_step(play)
        for buffer in buffers:
            buffer.add(*step)


def batches(buffer, batch_size):
    np.random.seed(0)
    return tuple(buffer.get(batch_size))


@pytest.mark.parametrize(
    ("play", "ours", "theirs"),
    [
        (Play(n_envs=3), CompressedRolloutBuffer, RolloutBuffer),
        (Play((20, 28, 3), axis=-1, kind="photo"), CompressedRolloutBuffer, RolloutBuffer),
        (Play((2,), np.float64, n_envs=2), CompressedRolloutBuffer, RolloutBuffer),
        (DictPlay(n_envs=2), CompressedDictRolloutBuffer, DictRolloutBuffer),
    ],
)
def test_equals_sb3(play, ours, theirs):
    ours, theirs = (play.build(cls, 20, gae_lambda=0.9) for cls in (ours, theirs))
    assert isinstance(ours, type(theirs))
    for _ in range(3):
        roll(play, 12, ours, theirs)
        ours = pickle.loads(pickle.dumps(ours))
        roll(play, 8, ours, theirs)
        for buffer in (ours, theirs):
            buffer.compute_returns_and_advantage(th.ones(play.n_envs), np.zeros(play.n_envs, bool))
        for batch_size in (7, None):
            assert_same(ours.observations, theirs.observations)
            assert_same(batches(ours, batch_size), batches(theirs, batch_size))
            ours = pickle.loads(pickle.dumps(ours))
        ours.reset(), theirs.reset()


def test_a_bad_step_changes_nothing():
    play = Play(n_envs=2)
    ours, theirs = (play.build(cls, 4) for cls in (CompressedRolloutBuffer, RolloutBuffer))
    roll(play, 2, ours, theirs)
    for argument, value in enumerate([np.ones((2, 4, 20, 28)), [1], 0.0, [0] * 3, th.ones(1), th.ones(5)]):
        step = list(rollout_step(play))
        step[argument] = value
        with pytest.raises(ValueError, match=r"has (dtype|shape)"):
            ours.add(*step)
    roll(play, 2, ours, theirs)
    with pytest.raises(ValueError, match="reset"):
        roll(play, 1, ours)
    assert_same(batches(ours, 3), batches(theirs, 3))


def test_the_class_must_fit_the_space():
    for play, cls in [(Play(), CompressedDictRolloutBuffer), (DictPlay(), CompressedRolloutBuffer)]:
        with pytest.raises(ValueError, match="for Dict spaces"):
            play.build(cls, 4)


def test_never_holds_a_whole_rollout():
    play = Play((1, 84, 84), n_envs=4)
    roll(play, 9, play.build(CompressedRolloutBuffer, 9))  # loads the kernels
    tracemalloc.start()
    buffer = play.build(CompressedRolloutBuffer, 128)
    roll(play, 128, buffer)
    assert sum(len(batch.observations) for batch in buffer.get(16)) == 512
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < buffer.plain_nbytes / 4
    assert buffer.nbytes < buffer.plain_nbytes / 20


def test_the_arguments_and_methods_of_sb3_extra_buffers():
    play = Play(n_envs=2)
    ours = play.build(CompressedRolloutBuffer, 5, normalize_images=True, compression_method="rle-jit")
    theirs = play.build(RolloutBuffer, 5)
    roll(play, 5, ours, theirs)
    assert_same(batches(ours, 4)[0].observations, batches(theirs, 4)[0].observations / 255)
    assert_same(ours.reconstruct_obs(7), th.tensor(theirs.observations[7]))


def test_compress_rollouts_swaps_only_what_it_knows():
    class Custom(RolloutBuffer):
        pass

    model = compress_rollouts(PPO("MlpPolicy", "CartPole-v1", gamma=0.5))
    assert (type(model.rollout_buffer), model.rollout_buffer.gamma) == (CompressedRolloutBuffer, 0.5)
    with pytest.raises(ValueError, match="Custom is not one of SB3's"):
        compress_rollouts(PPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=Custom))
    with pytest.raises(ValueError, match="replay_buffer_class"):
        compress_rollouts(DQN("MlpPolicy", "CartPole-v1", buffer_size=1))


@pytest.mark.parametrize("pos", [0, 2])
def test_a_program_may_set_pos_back(pos):
    play = Play(n_envs=2)
    ours = play.build(CompressedRolloutBuffer, 5)
    theirs = play.build(RolloutBuffer, 5)
    roll(play, 4, ours, theirs)
    ours.pos = theirs.pos = pos
    roll(play, 5 - pos, ours, theirs)
    assert_same(batches(ours, 4), batches(theirs, 4))


def test_a_step_that_the_parent_refuses_stores_no_frames():
    play = Play(n_envs=2)
    ours = play.build(CompressedRolloutBuffer, 5)
    theirs = play.build(RolloutBuffer, 5)
    roll(play, 2, ours, theirs)
    with pytest.raises(TypeError, match="action_masks"):
        ours.add(*rollout_step(play), action_masks=None)
    assert ours.pos == 2 and not ours.observations[2].any()
    roll(play, 3, ours, theirs)
    assert_same(batches(ours, 4), batches(theirs, 4))
