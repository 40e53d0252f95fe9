"""Episodes with T observations for T steps keep every step, and nothing bootstraps from an unknown one."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank, CompressedReplayBuffer, Mixture
from tests.bank import saved, twin

SPACES = spaces.Box(0, 99, (1,)), spaces.Discrete(9)


def add(bank, first, steps, terminated=False, **options):
    obs = np.arange(first, first + steps, dtype=np.float32)[:, None]
    rest = np.zeros(steps, int), obs[:, 0]
    return bank.add_episode(obs, *rest, terminated=terminated, has_final_obs=False, **options)


def three(**options):
    """Each observation and reward is its id. The dead ends are 2 and 6, and 5 terminated."""
    bank = Bank(20, *SPACES, seed=0, **options)
    add(bank, 0, 3)
    add(bank, 3, 3, terminated=True)
    add(bank, 6, 1)
    return bank


@pytest.mark.parametrize("prioritized", [False, True])
def test_no_sampler_of_transitions_draws_a_dead_end(prioritized):
    bank = three(prioritized=prioritized)
    view = bank.view(bank.episodes[:])
    for batch in (bank.sample(5000), view.sample(5000), next(bank.batches(5000))):
        np.testing.assert_allclose(np.bincount(batch.id), [1000, 1000, 0, 1000, 1000, 1000], 0.12)
        assert (batch.weight == 1).all()
    assert set(Mixture([bank, view], [1, 1]).sample(300).obs[:, 0]) == {0, 1, 3, 4, 5}
    assert set(bank.sample_windows(300).id) == set(range(7))
    with pytest.raises(ValueError, match="nothing to sample"):
        bank.view(bank.episodes[2:]).sample(1)


@pytest.mark.parametrize("highest", [9, 1e12])
def test_a_dead_end_with_most_of_the_priority_leaves_the_others_in_proportion(highest):
    bank = Bank(None, *SPACES, prioritized=True, alpha=1, seed=0)
    for _ in range(2000):
        add(bank, 0, 3, priority=[1, 3, highest])
    for normalize in ("batch", "buffer"):
        batch = bank.sample(2000, beta=1, normalize=normalize)
        assert batch.obs.max() == 1 and batch.obs.mean() == pytest.approx(0.75, abs=0.04)
        np.testing.assert_allclose(batch.weight, np.where(batch.obs[:, 0], 1 / 3, 1), 1e-5)


def test_a_sum_stops_before_a_dead_end_and_get_gives_it_no_weight():
    batch = three().get(range(7), n_steps=5, gamma=1)
    assert batch.reward.tolist() == [1, 1, 2, 12, 9, 5, 6]
    assert batch.next_obs[:, 0].tolist() == [2, 2, 2, 5, 5, 5, 6]
    assert batch.discount.tolist() == [1, 1, 0, 0, 0, 0, 0]
    assert batch.weight.tolist() == [1, 1, 0, 1, 1, 1, 0]


def test_windows_sequences_and_goals_end_with_the_last_step():
    bank = three()
    for pad, expected in (("edge", [[1, 2, 2], [4, 5, 5]]), ("zero", [[1, 2, 0], [4, 5, 0]])):
        windows = bank.get_windows([1, 4], obs=range(3), pad=pad)
        assert windows.obs[..., 0].tolist() == expected
        assert windows.obs_mask.tolist() == [[True, True, False]] * 2 and not windows.is_terminal.any()
    assert set(map(tuple, bank.sample_sequences(50, 3).id)) == {(0, 1, 2), (3, 4, 5)}
    assert set(bank.sample_sequences(200, 1).id.ravel()) == set(range(7))
    assert bank.sample_sequences(1, 7, cross_episodes=True).id.tolist() == [list(range(7))]
    with pytest.raises(ValueError, match="the longest has 3"):
        bank.sample_sequences(1, 4)
    goals = bank.future(np.tile([0, 2, 3], (99, 1)))
    assert [set(column) for column in goals.T] == [{0, 1}, {2}, {3, 4, 5}]


def test_every_copy_knows_them(tmp_path):
    world = saved.without_finals()
    bank = world.bank
    with bank.copy(directory=tmp_path / "bank", n_envs=2, autoreset="disabled"):
        reader = Bank.open(tmp_path / "bank", readonly=True)
    for each in (reader, bank.select(len), Bank.concatenate([bank]), pickle.loads(pickle.dumps(bank))):
        twin.assert_holds(each, world.twin)
        twin.assert_episodes(each, world.twin.episodes())
        assert set(each.sample(300).id) == set(range(10)) - {2, 9}
    episode = pickle.loads(pickle.dumps(bank.episodes[0]))
    assert len(episode.obs[:]) == 3 and not episode.has_final_obs
    assert bank.on("cpu").get([1, 2]).weight.tolist() == [1, 0]


@pytest.mark.parametrize(("size", "kept"), [(20, [0, 1, 3, 4, 5]), (4, [1, 3, 4, 5])])
def test_an_sb3_buffer_leaves_dead_ends_out_and_says_so(size, kept):
    with pytest.warns(UserWarning, match="2 episodes have no final observation"):
        bank = CompressedReplayBuffer.from_bank(three(), buffer_size=size, device="cpu").bank
    batch = bank.get(bank.ids, n_steps=3)
    assert batch.obs[:, 0].tolist() == kept
    assert batch.next_obs[:, 0].tolist() == [2 if each < 2 else 5 for each in kept]
    assert batch.terminated.tolist() == [each > 2 for each in kept]


def test_minari_says_what_it_has_no_place_for(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    from replaybank.adapters.minari import export_dataset

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.warns(UserWarning, match="1 that terminated repeat .* 2 that did not"):
        episodes = list(export_dataset(three(), "three-v0"))
    assert [each.observations[:, 0].tolist() for each in episodes] == [[0, 1, 2], [3, 4, 5, 5]]
    assert [each.rewards.tolist() for each in episodes] == [[0, 1], [3, 4, 5]]


def test_a_wrong_length_names_the_option():
    bank = three()
    for rows, has_final_obs in ((2, True), (3, False), (2, "no")):
        with pytest.raises(ValueError, match="has_final_obs"):
            bank.add_episode(np.eye(rows, 1), [0, 0], [0, 0], terminated=True, has_final_obs=has_final_obs)
    assert len(bank) == 7
