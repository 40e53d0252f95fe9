"""`view` and `split`: a view gives what its episodes hold, and nothing else."""

import pickle
import shutil
from collections import Counter

import numpy as np
import pytest

from replaybank import Bank, CompressedReplayBuffer
from replaybank.adapters.torch import Transitions
from tests.bank import numbered, twin
from tests.bank.twin import World


def is_even(episode):
    return len(episode) % 2 == 0


def with_view(n_envs=3, mode="next_step", **options):
    world = World(200, n_envs, mode, fields=["mode"], **options).play(250)
    return world, world.bank.view(is_even), list(filter(is_even, world.twin.episodes()))


def still_held(world, episodes):
    return sorted(each.id for steps in episodes for each in steps if each.id >= world.twin.held[0].id)


@pytest.mark.parametrize(("n_envs", "mode"), [(None, None), (3, "same_step"), (3, "next_step")])
def test_it_holds_its_episodes_until_the_bank_drops_them(n_envs, mode):
    world, view, episodes = with_view(n_envs, mode)
    assert view.ids.tolist() == world.bank.view(list(view.episodes)[::-1] * 2).ids.tolist()
    for _ in range(3):
        ids = still_held(world, episodes)
        for each in (view, pickle.loads(pickle.dumps(view))):
            assert (each.ids.tolist(), len(each)) == (ids, len(ids))
        counts = Counter(view.sample(300 * len(ids)).id)
        assert sorted(counts) == ids and 220 < min(counts.values()) < max(counts.values()) < 380
        twin.assert_batch(view, view.get(ids, n_steps=3), world.twin, 3)
        whole = [steps for steps in episodes if steps[0].id >= ids[0]]
        twin.assert_episodes(view, whole)
        twin.assert_episodes(copy := view.copy(), whole, ids=False)
        assert len(copy) == len(Bank.concatenate([view])) == len(ids)
        assert Transitions(view).__getitems__(range(len(ids))).batch.id.tolist() == ids
        for length, cross in ((3, False), (1, False), (7, True)):
            runs = [run for run in world.twin.sequences(length, cross) if all(id in counts for id, _ in run)]
            found = view.sample_sequences(30 * len(runs), length, cross_episodes=cross).id
            assert set(map(tuple, found.tolist())) == {
                tuple(-1 if end else id for id, end in run) for run in runs
            }
        world.play(40 // (n_envs or 1))
    world.play(200)
    assert len(view) == len(view.episodes) == 0
    with pytest.raises(ValueError, match="The view is empty"):
        view.sample(1)


def test_it_samples_by_the_banks_priorities():
    world, view, episodes = with_view(prioritized=True, alpha=1)
    bank, rng, priorities = world.bank, np.random.default_rng(0), {}
    for updates in (0, 1, 3, 50):
        for turn in range(updates):
            ids, new = rng.choice(bank.ids, 40), rng.uniform(0.2, 1, 40)
            (bank, view)[turn % 2].update_priorities(ids, new)
            priorities.update(zip(ids, new, strict=True))
        ids = still_held(world, episodes)
        scaled_priorities = np.array([priorities.get(id, 1) for id in ids])
        batch = view.sample(50_000, beta=1, normalize="buffer")
        counts = Counter(batch.id)
        assert sorted(counts) == ids
        np.testing.assert_allclose(
            [counts[id] for id in ids], 50_000 * scaled_priorities / scaled_priorities.sum(), atol=3
        )
        for steps in (batch, view.sample_sequences(50, 2, beta=1, normalize="buffer")):
            np.testing.assert_allclose(
                steps.weight,
                scaled_priorities.min()
                / scaled_priorities[np.searchsorted(ids, steps.id.reshape(len(steps.id), -1)[:, 0])],
                1e-5,
            )
        world.play(6)


def test_split_shares_out_the_whole_episodes():
    bank = with_view()[0].bank
    first, second = bank.split(0.25, seed=1)
    assert len(second.episodes) == round(len(bank.episodes) / 4)
    assert sorted([*first.ids, *second.ids]) == sorted(id for episode in bank.episodes for id in episode.id)
    assert (
        second.ids.tolist()
        == bank.split(0.25, seed=1)[1].ids.tolist()
        != bank.split(0.25, seed=2)[1].ids.tolist()
    )
    second.update(second.ids, reward=np.full(len(second), -1))
    assert (bank.get(bank.ids).reward == -1).sum() == len(second)
    with pytest.warns(UserWarning, match="no fields"):
        assert CompressedReplayBuffer.from_bank(second, n_envs=1).size() == len(second)


def test_a_view_of_a_reader_follows_its_flushes(tmp_path):
    world, _, episodes = with_view(directory=tmp_path)
    world.bank.flush()
    reader = Bank.open(tmp_path, readonly=True)
    kept = reader.episodes[-5:]
    view = reader.view(is_even)
    world.play(20).bank.flush()
    assert view.ids.tolist() == still_held(world, episodes) and len(reader.view(kept).episodes) == 5
    twin.assert_batch(view, view.sample(50), world.twin)


@pytest.mark.parametrize("as_list", [True, False])
def test_a_reader_views_only_those_of_the_writers_episodes_that_are_flushed(tmp_path, as_list):
    world, outcomes = World(5000, 4, "next_step", directory=tmp_path), Counter()
    reader = Bank.open(tmp_path, readonly=True)
    for _ in range(8):
        world.play(7).bank.flush()
        episodes = world.play(3).bank.episodes
        for at, episode in enumerate(episodes):
            given, is_flushed = [episode] if as_list else episodes[at : at + 1], episode.id[-1] < len(reader)
            outcomes[is_flushed, episode.id[0] + len(episode) <= len(reader)] += 1
            if is_flushed:
                assert reader.view(given).ids.tolist() == episode.id.tolist()
            else:
                with pytest.raises(KeyError, match="not been flushed"):
                    reader.view(given)
    assert outcomes[True, True] and outcomes[False, True]


@pytest.mark.parametrize("is_backed_up_open", [True, False])
def test_what_was_kept_is_refused_once_the_folder_is_restored_from_a_backup(tmp_path, is_backed_up_open):
    folder, backup = tmp_path / "bank", tmp_path / "backup"
    writer = numbered.add(numbered.new(folder, width=2, prioritized=True), 30)
    writer.flush() if is_backed_up_open else writer.close()
    shutil.copytree(folder, backup)
    numbered.add(writer if is_backed_up_open else Bank.open(folder), 30).close()
    reader = Bank.open(folder, readonly=True)
    episodes = reader.episodes
    early, late = reader.view(episodes[:3]), reader.view(episodes[2:5])
    pickled, dataset = pickle.dumps(late), Transitions(reader)
    reads = [
        lambda: late.sample(50),
        lambda: late.sample_sequences(5, 2),
        lambda: late.sample_windows(5),
        lambda: late.get([25]),
        lambda: late.ids,
        lambda: late.episodes,
        lambda: late.copy(),
        lambda: len(late),
        lambda: pickle.loads(pickled).sample(5),
        lambda: reader.view(episodes[3:4]),
        lambda: reader.view([episodes[3]]),
        lambda: dataset[45],
    ]
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)
    for more in (0, 70, 10):
        with Bank.open(folder) as writer:
            numbered.add(writer, more)
        for read in reads:
            with pytest.raises(KeyError, match="from a backup"):
                read()
        numbered.check(early.sample(50))
        numbered.check_episode(episodes[4])
        assert early.ids.tolist() == reader.view(episodes[:3]).ids.tolist() == list(range(30))


def test_bad_input_is_named():
    world, view, _ = with_view()
    bank, old = world.bank, world.bank.episodes[0]
    outside = np.setdiff1d(bank.ids, view.ids)[-1:]
    world.play(10)
    for call, error, cause in [
        (lambda: bank.view([]), ValueError, "would be empty"),
        (lambda: bank.view(lambda episode: False), ValueError, "would be empty"),
        (lambda: bank.view(bank.copy().episodes), ValueError, "of another bank"),
        (lambda: bank.view([bank.episodes[0], bank.copy().episodes[0]]), ValueError, "of another bank"),
        (lambda: bank.view([0, 1]), TypeError, "from bank.episodes"),
        (lambda: bank.view(bank.episodes[0]), TypeError, "a list of episodes"),
        (lambda: bank.view([old]), KeyError, "pushed this episode out"),
        (lambda: bank.split(0.001), ValueError, "leaves one view empty"),
        (lambda: bank.split(2), ValueError, "fraction"),
        (lambda: view.get(outside), KeyError, "outside the view"),
        (lambda: view.get_windows(outside), KeyError, "outside the view"),
    ]:
        with pytest.raises(error, match=cause):
            call()
