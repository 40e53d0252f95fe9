"""Reading part of a bank: some keys, offsets for each key, and views of some ids."""

import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

from replaybank import Bank, Mixture
from replaybank.adapters.torch import Transitions
from tests.bank import twin
from tests.bank.twin import World


@pytest.fixture
def world():
    return World(100, 2, "next_step", "nested", prioritized=True, end=0.3).play(70)


@pytest.mark.parametrize("keys", [["a"], ["b"], ["b", "a"], []])
def test_every_sampler_gives_only_the_keys(world, keys):
    bank = world.bank
    readers = [
        lambda bank, **x: bank.sample(5, n_steps=2, **x),
        lambda bank, **x: bank.get(bank.ids, **x),
        lambda bank, **x: bank.on("cpu").sample(5, **x),
        lambda bank, **x: bank.sample_sequences(5, 2, **x),
        lambda bank, **x: next(bank.batches(5, length=2, **x)),
        lambda bank, **x: Mixture([bank, bank], [1, 1]).sample(5, **x),
        lambda bank, **x: Mixture([bank, bank], [1, 1]).sample_sequences(5, 2, **x),
        lambda bank, **x: Transitions(bank, **x)[3],
        lambda bank, **x: Transitions(bank, windows={}, **x)[3],
    ]
    for read in readers:
        whole = read(bank.copy(seed=0))
        part = read(bank.copy(seed=0), keys=keys)
        for side in {"obs", "next_obs"} & set(part._fields):
            assert list(getattr(part, side)) == sorted(keys)
            assert all(twin.same(getattr(part, side)[key], getattr(whole, side)[key]) for key in keys)
        with pytest.raises(ValueError, match="no key 'c'"):
            read(bank, keys=["c"])


@pytest.mark.parametrize("pad", ["edge", "zero"])
def test_each_key_has_its_own_offsets(world, pad):
    bank = world.bank
    obs = {"b": range(-7, 1), "a": (2, 0)}
    mixed = next(Mixture([bank], [1]).batches(30, windows={"obs": obs, "pad": pad}))
    on_cpu = bank.on("cpu").sample_windows(30, obs=obs, pad=pad)
    for found in (bank.get_windows(bank.ids, obs=obs, pad=pad), on_cpu):
        for key, offsets in obs.items():
            single = bank.get_windows(found.id, obs=offsets, pad=pad)
            ours = found.obs[key], found.obs_mask[key], found.is_terminal[key], found.action
            assert twin.same(ours, (single.obs[key], single.obs_mask, single.is_terminal, single.action))
    assert mixed.obs_mask["b"].shape == (30, 8)
    assert list(bank.sample_windows(1, obs={"b": [0]}).obs) == ["b"]
    for bad in ({"obs": {}}, {"obs": obs, "keys": ["a"]}, {"obs": {"c": [0]}}, {"obs": {"a": 0}}):
        with pytest.raises(ValueError, match="obs"):
            bank.sample_windows(1, **bad)


def test_a_view_of_ids_draws_only_those_and_reads_their_neighbours(world):
    bank = world.bank
    ids = bank.ids[::3]
    view = pickle.loads(pickle.dumps(bank.view(ids=[*ids[::-1], ids[0]])))
    assert view.ids.tolist() == ids.tolist()
    batch = view.sample(500, n_steps=3)
    assert set(batch.id) == set(ids) >= set(view.sample_sequences(50, 2).id[:, 0])
    twin.assert_batch(bank, batch, world.twin, 3)
    assert twin.same(view.get_windows(ids, obs=(-1, 1)).obs, bank.get_windows(ids, obs=(-1, 1)).obs)
    with pytest.raises(KeyError, match="outside the view"):
        view.view(ids=bank.ids[:2])
    for bad, error in (([], ValueError), ([0], KeyError), (bank.ids > 60, ValueError)):
        with pytest.raises(error, match="id"):
            bank.view(ids=bad)
    with pytest.raises(TypeError, match="either"):
        bank.view(bank.episodes, ids=ids)


def test_its_copy_joins_no_steps_across_a_gap():
    bank = World(20, obs="vector", end=0).play(9).bank
    copy = bank.view(ids=[0, 1, 4, 5, 8]).copy()
    batch = copy.get(copy.ids, n_steps=9)
    assert batch.obs[:, 1].tolist() == [0, 1, 4, 5, 8]
    assert batch.next_obs[:, 1].tolist() == [2, 2, 6, 6, 9]


def test_its_split_keeps_each_episode_on_one_side(world):
    bank = world.bank
    ids = np.concatenate([episode.id[1:] for episode in bank.episodes])
    first, second = bank.view(ids=ids).split(0.5, seed=0)
    assert sorted([*first.ids, *second.ids]) == sorted(ids)
    assert set(first.locate(first.ids)[0]).isdisjoint(second.locate(second.ids)[0])


def test_a_view_has_the_banks_readers(world, tmp_path):
    bank = world.bank
    expected = world.twin.episodes()[2:8]
    view = bank.view(bank.episodes[2:8]).on("cpu")
    twin.assert_episodes(view.view(lambda x: len(x) > 1), [x for x in expected if len(x) > 1])
    twin.assert_episodes(view.select(lambda x: len(x) > 1), [x for x in expected if len(x) > 1], ids=False)
    view.save(tmp_path / "part")
    twin.assert_episodes(Bank.load(tmp_path / "part"), expected, ids=False)
    first, second = view.split(0.5)
    assert sorted([*first.ids, *second.ids]) == view.ids.tolist() and first.sample(1).reward.is_cpu
    assert twin.same(view.locate(view.future(view.ids))[0], bank.locate(view.ids)[0])
    with pytest.raises(KeyError, match="outside the view"):
        view.view(bank.episodes[:3])


def doubled(batch):
    return {"twice": 2 * batch.reward}


@pytest.mark.parametrize("collates", [False, True])
def test_a_transform_changes_each_batch(world, collates):
    bank = world.bank
    dataset = pickle.loads(pickle.dumps(Transitions(bank, transform=doubled)))
    (batch,) = DataLoader(dataset, 100, collate_fn=dataset.collate if collates else None)
    assert batch["twice"].tolist() == [2 * each.reward for each in world.twin.held]
    assert dataset[1] == {"twice": batch["twice"][1]}
    with pytest.raises(ValueError, match="must return a batch"):
        Transitions(bank, transform=lambda batch: None)[0]


def test_minari_gets_only_the_steps_of_a_view_of_ids(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    from replaybank.adapters.minari import export_dataset

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    view = World(20, obs="vector", end=0).play(9).bank.view(ids=[1, 2, 5])
    episodes = export_dataset(view, "parts-v0")
    assert [each.observations[:, 1].tolist() for each in episodes] == [[1, 2, 3], [5, 6]]
