import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer

from replaybank import CompressedDictReplayBuffer, CompressedReplayBuffer
from tests.play import DictPlay, Play, assert_same, assert_same_samples, box

SHAPES = pytest.mark.parametrize("shape", [(1,), (24, 24)], ids=["plain", "frames"])


def counting(shape, size=8):
    return CompressedReplayBuffer(size, box(shape), spaces.Discrete(2), "cpu", n_steps=3, gamma=0.5)


def add(buffer, number, done=False, timeout=False):
    """The step from observation `number` to the next, which earns `number`."""
    obs = np.full((1, *buffer.obs_shape), number, np.uint8)
    buffer.add(obs, obs + 1, [0], [number], [done or timeout], [{"TimeLimit.truncated": timeout}])


def outcome(buffer, slot):
    batch = buffer._get_samples(np.array([slot]))
    return (
        batch.rewards.item(),
        batch.next_observations.max().item(),
        batch.dones.item(),
        batch.discounts.item(),
    )


@SHAPES
def test_the_sum_stops_at_the_write_position(shape):
    buffer = counting(shape, size=4)
    for number in range(10):
        add(buffer, number)
    assert outcome(buffer, 1) == (9, 10, 0, 0.5)
    assert outcome(buffer, 0) == (8 + 9 / 2, 10, 0, 0.25)
    assert outcome(buffer, 3) == (7 + 8 / 2 + 9 / 4, 10, 0, 0.125)


@SHAPES
@pytest.mark.parametrize("timeout", [True, False])
def test_the_sum_stops_at_an_episodes_end(shape, timeout):
    buffer = counting(shape)
    add(buffer, 1)
    add(buffer, 2, done=True, timeout=timeout)
    add(buffer, 50)
    assert outcome(buffer, 0) == (1 + 2 / 2, 3, 0 if timeout else 1, 0.25)


@SHAPES
def test_the_sum_stops_at_a_reset_with_no_done(shape):
    buffer = counting(shape)
    for number in (1, 2, 50, 51):
        add(buffer, number)
    assert outcome(buffer, 0) == (1 + 2 / 2, 3, 0, 0.25)
    assert outcome(buffer, 2) == (50 + 51 / 2, 52, 0, 0.25)
    assert buffer.gaps[:4, 0].tolist() == [False, True, False, False]
    assert not buffer.timeouts.any()


@SHAPES
def test_a_marked_gap_stops_the_sum_until_it_is_overwritten(shape):
    buffer = counting(shape, size=4)
    add(buffer, 0)
    buffer.mark_gap()
    for number in (1, 2, 3):
        add(buffer, number)
    assert outcome(buffer, 0) == (0, 1, 0, 0.5)
    for number in (4, 5):
        add(buffer, number)
    assert outcome(buffer, 0) == (4 + 5 / 2, 6, 0, 0.25)


def test_an_infinite_reward_beyond_the_episode_stays_out_of_the_sum():
    buffer = counting((1,))
    add(buffer, 1, done=True)
    add(buffer, 2)
    buffer.rewards[1] = np.inf
    assert outcome(buffer, 0) == (1, 2, 1, 0.5)


@pytest.mark.parametrize("n_steps", [2, 3, 9, 20])
@pytest.mark.parametrize("chained", [True, False])
def test_equals_sb3(n_steps, chained):
    play = Play(n_envs=2, kind="noise")
    ours, theirs = (
        play.build(cls, 60, n_steps=n_steps) for cls in (CompressedReplayBuffer, NStepReplayBuffer)
    )
    for seed in range(8):
        for _ in range(7):
            play.fill(1, ours, theirs)
            if not chained:
                play.reset()
        assert_same_samples(ours, theirs, 200, seed=seed)
    assert ours.plain_nbytes == play.build(CompressedReplayBuffer, 60).plain_nbytes


def test_dict_observations_follow_the_plain_ones():
    plain, keyed = Play(n_envs=2), DictPlay(n_envs=2)
    theirs, ours = plain.build(NStepReplayBuffer, 40), keyed.build(CompressedDictReplayBuffer, 40, n_steps=3)
    plain.fill(33, theirs)
    keyed.fill(33, ours)
    np.random.seed(0)
    expected = theirs.sample(100)
    np.random.seed(0)
    batch = ours.sample(100)
    images = {name: getattr(batch, name)["image"] for name in ("observations", "next_observations")}
    assert_same(batch._replace(**images), expected)
    assert_same(
        batch.next_observations["vector"].numpy(), keyed.keyed(expected.next_observations.numpy())["vector"]
    )
