"""A mixture's shares, its order of rows, and its ids."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybank import Bank, Mixture


def new_bank(mark, **options):
    """Each observation has its bank's mark and its own id."""
    spaces = gym.spaces.Box(0, 100, (2,), np.uint16), gym.spaces.Discrete(2)
    bank = Bank(50, *spaces, fields={"value": gym.spaces.Box(0, 100, ())}, seed=mark, **options)
    for start in (0, 20):
        obs = np.stack([np.full(21, mark), start + np.arange(21)], 1)
        bank.add_episode(obs, np.zeros(20), np.zeros(20), terminated=True, value=np.zeros(20))
    return bank


BANKS = [new_bank(mark) for mark in range(4)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 100), min_size=1, max_size=4).filter(any), st.integers(0, 40))
def test_each_share_is_rounded_up_or_down_and_exact_over_time(weights, size):
    mixture = Mixture(BANKS[: len(weights)], weights)
    exact = np.array(weights) * size / sum(weights)
    counts = np.array(
        [np.bincount(mixture.sample(size).obs[:, 0], minlength=len(weights)) for _ in range(30)]
    )
    assert (counts.sum(1) == size).all() and (abs(counts - exact) < 1).all()
    assert (abs((counts - exact).cumsum(0)) < (1 if len(weights) < 3 else 1.5)).all()


def test_a_share_of_one_percent_is_drawn_even_by_mixtures_that_are_made_for_one_batch():
    mixture = Mixture(BANKS[:2], [0.01, 0.99])
    assert sum((mixture.sample(32).obs[:, 0] == 0).sum() for _ in range(100)) == 32
    drawn = sum((Mixture(BANKS[:2], [0.01, 0.99]).sample(32).obs[:, 0] == 0).sum() for _ in range(1000))
    assert 270 < drawn < 370


@pytest.mark.parametrize("device", [None, "cpu"])
def test_rows_are_shuffled_and_stay_whole(device):
    mixture = Mixture([bank if device is None else bank.on(device) for bank in BANKS[:2]], [1, 1])
    for batch in (mixture.sample(512), mixture.sample_windows(512), mixture.sample_sequences(512, 1)):
        marks = np.asarray(batch.obs).reshape(512, 2)[:, 0]
        sources = mixture.source(batch.id).ravel()
        assert marks.sum() == 256 and all(40 < part.sum() < 88 for part in marks.reshape(4, -1))
        assert (sources == np.where(batch.id.ravel() == -1, -1, marks.astype(int))).all()
    batch = mixture.sample(64)
    assert (np.asarray(batch.next_obs) == np.asarray(batch.obs) + np.arange(2)).all()


def test_a_bank_refuses_its_ids_and_it_refuses_a_banks():
    bank = new_bank(1, prioritized=True)
    mixture = Mixture([BANKS[0], bank], [1, 1])
    ids = mixture.sample(8).id
    with pytest.raises(ValueError, match=r"mixture\.update_priorities"):
        bank.update_priorities(ids, np.ones(8))
    with pytest.raises(ValueError, match=r"mixture\.update"):
        bank.update(ids, value=np.ones(8))
    with pytest.raises(KeyError, match="Mixture"):
        bank.get(ids)
    for others in (bank.ids, [-2], Mixture(BANKS, [0, 0, 0, 1]).sample(1).id):
        with pytest.raises(ValueError, match="never gave"):
            mixture.source(others)


def test_values_reach_the_rows_that_they_are_for():
    banks = [new_bank(0), new_bank(1, prioritized=True, alpha=1.0), new_bank(2, prioritized=True, alpha=1.0)]
    mixture = Mixture([banks[0].view(banks[0].episodes[1:]), *banks[1:]], [1, 1, 1])
    sequences = mixture.sample_sequences(300, 8, cross_episodes=True)
    wanted = sequences.obs.sum(-1) + 1.0
    mixture.update(sequences.id, value=wanted, reward=-wanted)
    is_step = sequences.id != -1
    for mark, bank in enumerate(banks):
        steps = sequences.obs[is_step & (sequences.obs[..., 0] == mark)][:, 1]
        held = bank.get(bank.ids)
        expected = np.where(np.isin(bank.ids, steps), mark + bank.ids + 1, 0)
        assert held.fields["value"].tolist() == (-held.reward).tolist() == expected.tolist()
    batch = mixture.sample(900)
    mixture.update_priorities(batch.id, np.where(batch.obs[:, 1] == 10 * batch.obs[:, 0], 1e12, 1))
    assert [set(bank.sample(20).id) for bank in banks[1:]] == [{10}, {20}]


def test_a_refused_update_changes_no_bank(tmp_path):
    first, second = new_bank(0, prioritized=True), new_bank(1, prioritized=True)
    mixture = Mixture([first, second], [1, 1])
    ids = mixture.sample(8).id
    bad = np.where(mixture.source(ids) == 1, np.nan, 9)
    with pytest.raises(ValueError, match="NaN"):
        mixture.update(ids, reward=bad)
    with pytest.raises(ValueError, match="NaN"):
        mixture.update_priorities(ids, bad)
    second.copy(directory=tmp_path).close()
    mixture = Mixture([first, Bank.open(tmp_path, readonly=True)], [1, 1])
    with pytest.raises(ValueError, match="read-only"):
        mixture.update(ids, reward=np.ones(8))
    with pytest.raises(ValueError, match="read-only"):
        mixture.update_priorities(ids, np.full(8, 9))
    batch = first.sample(500)
    assert not batch.reward.any() and (batch.weight == 1).all()
    with pytest.raises(ValueError, match="prioritized=True"):
        Mixture(BANKS[:2], [1, 1]).update_priorities(ids, np.ones(8))


def test_banks_with_different_discounts_need_one_to_be_chosen():
    mixture = Mixture([BANKS[0], new_bank(1, gamma=0.5)], [1, 1])
    with pytest.raises(ValueError, match="different discounts"):
        mixture.sample(8)
    assert set(mixture.sample(64, gamma=0.25).discount) <= {0.25, 0}
