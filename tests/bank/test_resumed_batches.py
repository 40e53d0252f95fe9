"""A run that is saved while `batches()` is in use goes on with the batches of one that never stopped."""

import copy
import os
import pickle

import numpy as np
import pytest

from replaybank import Bank, Mixture
from replaybank.schema.tree import mapped
from tests.bank import twin
from tests.bank.twin import World

CALLS = [
    {"n_steps": 3},
    {"length": 4, "cross_episodes": True, "prefetch": 5},
    {"windows": {"obs": (-1, 0), "action": range(3)}},
]


def new_world(**options):
    return World(60, 2, "next_step", "nested", fields=["latent"], prioritized=True, **options).play(40)


def train(world, batches, steps):
    """Each step adds, and changes priorities, so a batch depends on when it was drawn."""
    found = []
    for _ in range(steps):
        batch = next(batches)
        world.play(1).bank.update_priorities(batch.id, 1 + batch.id % 7)
        found.append(tuple(mapped(np.asarray, batch)))
    return found


def by_snapshot(bank, folder):
    bank.save(folder / "snapshot")
    Bank.load(folder / "snapshot").save(folder / "snapshot")
    return Bank.load(folder / "snapshot")


def by_pickle(bank, folder):
    return pickle.loads(pickle.dumps(bank))


def by_closing(bank, folder):
    bank.close()
    return Bank.open(bank.directory)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("restart", [by_snapshot, by_pickle, by_closing])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_it_goes_on_as_if_it_had_never_stopped(tmp_path, call, restart, device):
    if restart is by_closing and os.name != "posix":
        pytest.skip("a bank on disk needs Linux or macOS")

    def batches(bank):
        return (bank if device is None else bank.on(device)).batches(5, **call)

    whole = new_world()
    expected = train(whole, batches(whole.bank), 12)
    world, found = new_world(directory=tmp_path / "bank" if restart is by_closing else None), []
    for steps in (3, 1, 0, 8):
        in_use = batches(world.bank)
        found += train(world, in_use, steps)
        world.bank = restart(world.bank, tmp_path)
    assert twin.same(tuple(found), tuple(expected))
    assert type(next(batches(world.bank)).reward) is type(next(batches(whole.bank)).reward)


def test_each_iterator_gets_its_own_back_and_saving_disturbs_none():
    def iterators(bank):
        views = [bank.view(bank.episodes[:1]), bank.view(bank.episodes[1:])]
        return [each.batches(size) for each in (bank, *views) for size in (4, 4, 6)]

    def ids(in_use):
        return [next(each).id.tolist() for each in in_use for _ in range(3)]

    bank, whole = new_world().bank, iterators(new_world().bank)
    in_use = iterators(bank)
    assert ids(in_use) == ids(whole)
    loaded = by_pickle(bank, None)
    assert ids(iterators(loaded)) == ids(in_use) == ids(whole)


def test_a_pickled_mixture_goes_on_too():
    mixture = Mixture([new_world().bank, new_world().bank], [0.3, 0.7])
    in_use = mixture.batches(5)
    next(in_use)
    resumed = pickle.loads(pickle.dumps(mixture)).batches(5)
    assert all(twin.same(tuple(next(resumed)), tuple(next(in_use))) for _ in range(8))


def test_they_are_not_given_after_a_new_seed_a_copy_or_an_update(tmp_path):
    bank = new_world().bank
    in_use = bank.batches(16)
    next(in_use)
    bank.save(tmp_path / "bank")
    others = [Bank.load(tmp_path / "bank", seed=1), copy.deepcopy(bank), Bank.load(tmp_path / "bank")]
    others[-1].update(bank.ids, reward=np.full(len(bank), 99))
    waiting = next(in_use).id.tolist()
    batches = [next(each.batches(16)) for each in others]
    assert waiting not in [batch.id.tolist() for batch in batches]
    assert set(batches[-1].reward) == {99}


def test_a_damaged_batch_is_refused():
    bank = new_world().bank
    in_use = bank.batches(4)
    next(in_use)
    state = bank.__getstate__() | {"seed": None}
    packed = state["bank"]["prefetched"]["queues"][0]["batches"]
    packed[0] = packed[0][:-9]
    loaded = Bank.__new__(Bank)
    loaded.__setstate__(state)
    with pytest.raises(ValueError, match="damaged"):
        next(loaded.batches(4))
