"""`newest=`, `sample_episodes`, `get_sequences` and `priorities`. The state machine checks their contents."""

import os
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaybank import Bank, CompressedReplayBuffer, Mixture
from tests.bank import twin
from tests.bank.twin import World

STATES = spaces.Box(0, np.inf, (1,))


def of_lengths(*lengths, capacity=None, **options):
    bank = Bank(capacity, STATES, spaces.Discrete(2), seed=0, **options)
    for length in lengths:
        bank.add_episode(np.arange(length + 1.0)[:, None], [0] * length, [1] * length, terminated=True)
    return bank


def shares(ids, among):
    assert set(ids) <= set(among)
    return np.array([np.mean(ids == id) for id in among])


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize(
    ("capacity", "steps", "newest"), [(5000, 4999, 17), (300, 420, 200), (256, 512, 999)]
)
def test_the_newest_are_drawn_and_weighted_by_their_own_priorities(capacity, steps, newest, as_view):
    bank = of_lengths(steps, capacity=capacity, prioritized=True, alpha=1)
    readable = bank.view(ids=bank.ids[::2]) if as_view else bank
    ids = readable.ids[-newest:]
    given = np.random.default_rng(0).uniform(1, 9, len(ids))
    bank.update_priorities(bank.ids, np.where(bank.ids % 3, 1e30, 0))  # which must not drown the newest
    bank.update_priorities(ids, given)
    batch = readable.sample(50_000, newest=newest, beta=1, normalize="buffer")
    np.testing.assert_allclose(shares(batch.id, ids), given / given.sum(), atol=1e-4)
    np.testing.assert_allclose(batch.weight, given.min() / bank.priorities(batch.id), 1e-5)
    sequences = readable.sample_sequences(3, 2, newest=newest, beta=1, normalize="buffer")
    np.testing.assert_allclose(sequences.weight, given.min() / bank.priorities(sequences.id[:, 0]), 1e-5)
    assert readable.sample(3, newest=newest).weight.max() == 1


def test_without_priorities_each_of_the_newest_is_as_likely():
    bank = of_lengths(30, capacity=20)
    np.testing.assert_allclose(shares(bank.sample(20_000, newest=4).id, range(26, 30)), 0.25, atol=0.02)
    starts = bank.sample_sequences(20_000, 3, newest=4).id[:, 0]
    np.testing.assert_allclose(shares(starts, range(26, 29)), 1 / 3, atol=0.02)
    with pytest.raises(ValueError, match="among the newest transitions: the longest has 5"):
        bank.sample_sequences(1, 6, newest=4)


@pytest.mark.parametrize("kind", [{}, {"length": 2}, {"windows": {}}, {"episodes": True}])
def test_batches_and_mixtures_take_newest_and_refuse_a_bad_one(kind):
    bank = of_lengths(5, 5, 5)
    assert next(bank.batches(50, newest=5, **kind)).id.reshape(50, -1)[:, 0].min() == 10
    banks = [of_lengths(9, 5), of_lengths(9, 2, 3)]
    assert next(Mixture(banks, [1, 1]).batches(50, newest=5, **kind)).obs.max() <= 5
    before = pickle.dumps(bank)
    for bad in (0, -1, 2.5, True):
        with pytest.raises(ValueError, match="newest must be"):
            next(bank.batches(5, newest=bad, **kind))
    assert pickle.dumps(bank) == before


def test_every_whole_episode_is_as_likely():
    bank = of_lengths(20, 1, 30, 2, capacity=40, prioritized=True)
    bank.add([0], 0, 0, [1], False, False)
    bank.update_priorities([20], [1e9])
    np.testing.assert_allclose(
        shares(bank.sample_episodes(9000, length=1).id, [20, 21, 51]), 1 / 3, atol=0.02
    )
    assert set(bank.view(ids=[20, 21, 51, 52]).sample_episodes(50).id) == {20, 51}
    assert set(Bank.concatenate([bank, bank]).sample_episodes(200).action_mask.sum(1)) == {1, 30, 2}


def test_episodes_are_cut_and_padded():
    bank = of_lengths(2)
    assert bank.sample_episodes(1, length=4).obs.ravel().tolist() == [0, 1, 2, 0, 0]
    assert bank.sample_episodes(1, length=4, pad="edge").obs.ravel().tolist() == [0, 1, 2, 2, 2]
    assert not bank.sample_episodes(1, length=1).is_terminal.any()
    assert torch.equal(bank.on("cpu").sample_episodes(1).reward, torch.ones(1, 2))
    assert torch.equal(bank.on("cpu").get_sequences([1], 2).is_last, torch.tensor([[False, True]]))
    assert of_lengths(70_000).sample_episodes(1).obs[0, -1] == 70_000


def test_a_mixtures_episodes_are_as_long_as_the_longest_of_any_bank():
    banks = [of_lengths(2), of_lengths(5)]
    banks[0].update([0], discount=0.5)
    mixture = Mixture(banks, [1, 3])
    found = mixture.sample_episodes(8)
    assert found.action_mask.sum(1).tolist() == [[2, 5][source] for source in mixture.source(found.id)]
    assert found.fields["discount"].sum(1).tolist() == [[1.5, 5][x] for x in mixture.source(found.id)]
    assert mixture.sample_episodes(8, length=3).obs.shape == (8, 4, 1)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (200_000, {}, "200,000 episodes of 1,000 steps would take more than 32 GiB"),
        (10**12, {}, "32 GiB"),
        (1, {"length": 10**12}, "length must be"),
        (1, {"length": 0}, "length must be"),
        (1, {"pad": "wrap"}, "pad must be"),
        (1, {"newest": 3}, "no whole episode among the newest 3"),
    ],
)
def test_a_bad_batch_of_episodes_is_refused_and_changes_nothing(size, options, message):
    bank = of_lengths(1000, 1000)
    before = pickle.dumps(bank)
    with pytest.raises(ValueError, match=message):
        bank.sample_episodes(size, **options)
    assert pickle.dumps(bank) == before


def test_waiting_batches_of_episodes_are_saved_with_their_lengths():
    bank = World(90, obs="nested", rewards=(2,), discounts=1).play(90).bank
    batches = bank.batches(2, episodes=True, prefetch=5)
    next(batches)
    resumed = pickle.loads(pickle.dumps(bank)).batches(2, episodes=True, prefetch=5)
    pairs = [(next(batches), next(resumed)) for _ in range(7)]
    assert all(twin.same(*pair) for pair in pairs) and len({x.reward.shape for x, _ in pairs[:5]}) > 1


def test_get_sequences_names_the_first_that_is_too_short():
    bank = of_lengths(3, 3)
    with pytest.raises(KeyError, match="from the id 2"):
        bank.get_sequences([0, 2, 1, 5], 3)
    assert bank.get_sequences([2], 3, cross_episodes=True).id.tolist() == [[2, -1, 3]]
    assert bank.get_sequences([], 3).obs.shape == (0, 3, 1)
    with pytest.raises(ValueError, match="smaller batches"):
        bank.get_sequences([0], 10**12)


@pytest.mark.parametrize("alpha", [0, 1e-3, 0.6, 1])
def test_priorities_come_back_as_they_were_given(tmp_path, alpha):
    bank = of_lengths(4, prioritized=True, alpha=alpha)
    narrow = bank.nbytes
    bank.update_priorities([0, 1], np.float32([0, 2.5]))
    assert bank.nbytes == narrow and bank.priorities([[0, 1, 2]]).tolist() == [[0, 2.5, 1]]
    recorder = bank.recorder()
    recorder.add([0], 0, 0, [1], False, False, priority=np.pi)
    recorder.add([1], 0, 0, [2], False, False)
    bank.add_chunk(recorder.take())
    bank.add([0], 0, 0, [1], False, False, priority=1e-20)
    bank.add_episode(np.zeros((100, 1)), [0] * 99, [0] * 99, terminated=True)  # so that it grows
    bank.save(tmp_path / "bank")
    expected = [0, 2.5, 1, 1, np.pi, np.pi, 1e-20] + [np.pi] * 99
    for each in (bank, Bank.load(tmp_path / "bank"), bank.copy(alpha=0.5), bank.on("cpu")):
        assert each.priorities(each.ids).tolist() == expected
    assert 0 not in bank.copy(alpha=1).sample(500).id


@pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")
def test_a_reader_follows_the_priorities(tmp_path):
    bank = of_lengths(20_000, capacity=30_000, prioritized=True, directory=tmp_path)
    bank.flush()
    reader = Bank.open(tmp_path, readonly=True)
    for priority in (0, 2, 0.1, 0.2):
        bank.update_priorities([7], [priority])
        newest = bank.add([0], 0, 0, [1], False, False, priority=priority)
        bank.flush()
        assert reader.priorities([6, 7, newest]).tolist() == [1, priority, priority]
        assert reader.sample(1, newest=1).id == newest


def test_an_sb3_buffer_keeps_its_priorities_through_an_alpha_of_0():
    buffer = CompressedReplayBuffer.from_bank(of_lengths(2, capacity=2, prioritized=True), prioritized=True)
    buffer.update_priorities([0, 1], [0, 3])
    buffer.alpha = 0.0
    buffer.alpha = 1.0
    assert buffer.bank.priorities([0, 1]).tolist() == [0, 3] and buffer.sample(50).indices.all()


def test_priorities_of_a_mixture_and_of_what_has_none():
    banks = [of_lengths(1, prioritized=True), of_lengths(1)]
    mixture = Mixture(banks, [1, 1])
    ids = mixture.sample(4).id
    mixture.update_priorities(ids, np.full(4, 0.3))
    np.testing.assert_array_equal(mixture.priorities(ids), np.where(mixture.source(ids), np.nan, 0.3))
    with pytest.raises(ValueError, match="prioritized=True"):
        banks[1].priorities([0])
    with pytest.raises(KeyError, match="no transition with the id 1"):
        banks[0].priorities([1])
