"""Several rewards for each step, and steps with discounts of their own. The state machine mixes them more."""

import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaybank import Bank, Chunk, CompressedReplayBuffer, Mixture
from tests.bank import twin
from tests.bank.twin import World

STATES = spaces.Box(0, 9, (1,))
PAIR = spaces.Box(-np.inf, np.inf, (2,))
OBS = np.arange(4, dtype=np.float32)[:, None]
on_posix = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")


def three_steps(reward=(1, 2, 4), discount=None, terminated=False, **options):
    bank = Bank(9, STATES, spaces.Discrete(2), gamma=0.5, **options)
    bank.add_episode(OBS, [0, 1, 0], np.array(reward), terminated=terminated, discount=discount)
    return bank


def test_a_discount_multiplies_gamma_for_all_that_follows_its_step():
    bank = three_steps(discount=[0.5, 0.25, 0.5])
    assert bank.get([0, 1, 2]).discount.tolist() == [0.25, 0.125, 0.25]
    batch = bank.get([0, 1], n_steps=3)
    assert batch.reward.tolist() == [1 + 2 / 4 + 4 / 32, 2 + 4 / 8]
    assert batch.discount.tolist() == [1 / 128, 1 / 32]
    assert bank.returns_to_go([0, 1, 2]).tolist() == [*batch.reward.tolist(), 4]
    assert bank.episodes[0].total_reward == 7


def test_each_entry_has_its_own_sum_and_a_zero_discount_hides_what_follows():
    bank = three_steps([[1, 8], [2, 8], [4, np.nan]], [[1, 1], [1, 0], [1, 1]], reward_space=PAIR)
    batch = bank.get([0], n_steps=3)
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([[3, 12]], [[0.125, 0]])
    assert bank.returns_to_go([[0, 1]]).tolist() == [[[3, 12], [4, 8]]]
    assert bank.sample(0).reward.shape == bank.sample(0, n_steps=2).discount.shape == (0, 2)
    assert bank.reward_space == bank.view(ids=[0]).reward_space == PAIR


def test_a_batch_larger_than_one_part_of_the_sums():
    world = World(50, obs="vector", rewards=(2,), discounts=1).play(60)
    twin.assert_batch(world.bank, world.bank.sample(40, n_steps=20_000), world.twin, 20_000)


def test_a_bank_that_was_given_none_holds_none():
    plain = three_steps()
    assert plain.nbytes < three_steps(discount=0.3).nbytes
    assert (
        plain.episodes[0].fields
        == plain.sample_sequences(1, 2).fields
        == plain.sample_windows(1).fields
        == {}
    )


def test_sequences_windows_and_episodes_have_each_steps_own():
    bank = three_steps(discount=[0.5, 0.25, 1])
    assert bank.sample_sequences(1, 4).fields["discount"].tolist() == [[0.5, 0.25, 1, 0]]
    assert bank.get_windows([1], fields=(-2, 0, 1)).fields["discount"].tolist() == [[0.5, 0.25, 1]]
    on_device = bank.on("cpu").get_windows([1], fields=(-2, 0), pad="zero").fields["discount"]
    assert torch.equal(on_device, torch.tensor([[0, 0.25]]))
    episode = pickle.loads(pickle.dumps(bank.episodes[0]))
    assert (
        episode.fields["discount"].tolist() == [0.5, 0.25, 1] and bank.fields == bank.sample(1).fields == {}
    )


@pytest.mark.parametrize("autoreset", ["next_step", "no_final_obs"])
def test_extend_stores_what_add_does(autoreset):
    world = World(40, 2, autoreset, "vector", end=0.4, rewards=(2,), discounts=1)
    arguments, fields, real = world.many_steps(30)
    world.bank.extend(*arguments, **fields)
    world.record(real)
    twin.assert_holds(world.bank, world.twin)
    twin.assert_episodes(world.bank, world.twin.episodes())
    episode = world.bank.episodes[0]
    assert twin.same(pickle.loads(pickle.dumps(episode)).obs[:], episode.obs[:])


def test_a_device_view_takes_and_gives_tensors():
    view = Bank(9, STATES, spaces.Discrete(2), reward_space=PAIR, gamma=0.5).on("cpu")
    obs = torch.tensor(OBS)
    view.add(obs[0], 1, torch.tensor([1.0, 2.0]), obs[1], False, False, discount=torch.tensor([0.5, 1.0]))
    batch = view.sample(1)
    assert torch.equal(batch.reward, torch.tensor([[1.0, 2.0]]))
    assert torch.equal(batch.discount, torch.tensor([[0.25, 0.5]]))


@on_posix
@pytest.mark.parametrize("rewards", [(), (3,)])
def test_a_bank_on_disk_and_its_reader_get_discounts_late(tmp_path, rewards):
    world = World(9000, 2, "next_step", "vector", fields=["latent"], rewards=rewards, directory=tmp_path)
    world.play(5).bank.flush()
    reader = Bank.open(tmp_path, readonly=True)
    with pytest.raises(ValueError, match="read-only"):
        reader.update([0], discount=0.5)
    world.discounts = 0.5
    for _ in range(2):
        world.play(9).bank.flush()
        twin.assert_holds(reader, world.twin)
    world.bank.add_field("other", twin.FIELDS["latent"], fill=1)
    world.fields["other"] = twin.FIELDS["latent"]
    for each in world.twin.all:
        each.fields["other"] = np.ones(80, np.float32)
    world.play(3).bank.update([1], discount=0.125)
    world.twin.all[1].discount = 0.125
    world.bank.close()
    with Bank.open(tmp_path) as world.bank:
        twin.assert_holds(world.play(3).bank, world.twin)
    for bank in (reader, Bank.load(tmp_path)):
        twin.assert_holds(bank, world.twin)


def test_banks_with_and_without_discounts_are_joined_and_mixed():
    banks = [three_steps(), three_steps(discount=0.5)]
    joined = Bank.concatenate(banks)
    assert joined.get(joined.ids).discount.tolist() == [0.5] * 3 + [0.25] * 3
    assert banks[1].select(lambda _: True).get([0]).discount == 0.25
    mixture = Mixture(banks, [1, 1])
    batch = mixture.sample(8)
    assert batch.discount.tolist() == [[0.5, 0.25][source] for source in mixture.source(batch.id)]
    for found in (mixture.sample_sequences(8, 2), mixture.sample_windows(8)):
        sources = mixture.source(found.id.reshape(8, -1)[:, 0])
        assert found.fields["discount"][:, 0].tolist() == [[1, 0.5][source] for source in sources]


def test_other_shapes_of_reward_are_neither_joined_nor_mixed_nor_taken_in():
    banks = [three_steps(), three_steps(np.ones((3, 2)), reward_space=PAIR)]
    for join in (Bank.concatenate, lambda banks: Mixture(banks, [1, 1])):
        with pytest.raises(ValueError, match="reward_space must agree"):
            join(banks)
    recorder = banks[1].recorder()
    recorder.add(OBS[0], 0, [1, 2], OBS[1], False, False)
    with pytest.raises(ValueError, match=r"rewards of shape \(2,\)"):
        banks[0].add_chunk(recorder.take())


def test_a_chunk_with_a_bad_discount_is_refused():
    recorder = three_steps().recorder()
    recorder.add(OBS[0], 0, 1, OBS[1], False, False, discount=0.5)
    contents = recorder.take()._contents
    with pytest.raises(ValueError, match="discount is out of range"):
        Chunk.from_bytes(Chunk._of(contents._replace(discounts=np.float32([2]))).to_bytes())
    with pytest.raises(ValueError, match="other spaces"):
        three_steps().add_chunk(Chunk._of(contents._replace(discounts=np.ones((1, 2), np.float32))))


@pytest.mark.parametrize(
    ("reward", "discount", "message"),
    [
        (1.0, 0.5, r"reward has shape .*reward_space"),
        ([1, 2, 3], 0.5, r"reward has shape .*reward_space"),
        ([1, 2], [0.5] * 3, "discount has shape"),
        *(([1, 2], bad, "discount must lie from 0 to 1") for bad in (-0.1, 1 + 1e-12, np.nan, [1, np.inf])),
        ([1, 2], "half", "discount must hold real numbers"),
    ],
)
def test_bad_values_are_refused_and_change_nothing(reward, discount, message):
    bank = three_steps(np.ones((3, 2)), reward_space=PAIR)
    recorder = bank.recorder()
    before = pickle.dumps(bank)
    one = [discount] if np.ndim(discount) else discount
    for target in (bank, recorder):
        with pytest.raises(ValueError, match=message):
            target.add(OBS[0], 0, reward, OBS[1], False, False, discount=discount)
        with pytest.raises(ValueError, match=message):
            target.extend(OBS[:1], [0], [reward], OBS[1:2], [False], [False], discount=one)
        with pytest.raises(ValueError, match=message):
            target.add_episode(OBS[:2], [0], [reward], terminated=True, discount=one)
    with pytest.raises(ValueError, match=message):
        bank.update([0], reward=[reward], discount=one)
    assert pickle.dumps(bank) == before and not len(recorder)


def test_several_rewards_need_a_reward_space_that_is_a_box():
    with pytest.raises(ValueError, match="build the bank with a reward_space"):
        three_steps(np.ones((3, 2)))
    for space in (spaces.Discrete(2), spaces.Box(0, 1, (0,)), (2,)):
        with pytest.raises(ValueError, match="reward_space must be a Box"):
            three_steps(reward_space=space)


def test_banks_from_arrays_and_episodes_find_the_shape():
    rewards = np.arange(8).reshape(4, 2)
    bank = Bank.from_arrays(OBS, OBS, rewards, next_obs=OBS + 1, discount=np.full((4, 1), 0.5), gamma=1)
    assert bank.reward_space == PAIR and bank.get([0], n_steps=2).reward.tolist() == [[1, 2.5]]
    assert Bank.from_arrays(OBS, OBS, OBS).reward_space is None
    assert Bank.from_arrays(OBS, OBS, OBS, reward_space=STATES).get([0]).reward.shape == (1, 1)
    assert Bank.from_arrays(OBS, OBS, reward_space=PAIR).get([0]).reward.tolist() == [[0, 0]]


def test_for_env_reads_a_reward_space_through_wrappers():
    env = gym.make("CartPole-v1")
    env.unwrapped.reward_space = PAIR
    assert Bank.for_env(env, 9).reward_space == PAIR
    assert Bank.for_env(env, 9, reward_space=None).reward_space is None
    env.unwrapped.reward_space = spaces.Box(0, 1, (1,))  # as some describe a plain number
    assert Bank.for_env(env, 9).reward_space is None


def test_an_sb3_buffer_refuses_what_it_has_no_place_for():
    with pytest.raises(ValueError, match="one reward for each step"):
        CompressedReplayBuffer.from_bank(three_steps(np.ones((3, 2)), reward_space=PAIR))
    bank = three_steps(discount=[1, 0.5, 0], terminated=True)
    with pytest.raises(ValueError, match="own discount, and 1 steps"):
        CompressedReplayBuffer.from_bank(bank)
    bank.update([1], discount=1)  # The 0 that is left says only that the episode terminated.
    assert CompressedReplayBuffer.from_bank(bank).bank.get([0, 1, 2]).discount.tolist() == [0.5, 0.5, 0]
