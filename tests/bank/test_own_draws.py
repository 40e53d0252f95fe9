"""No two copies of a bank, and no two processes, draw the same batches; and one seed decides them all."""

import copy
import multiprocessing
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from replaybank import Bank

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")


def new_bank(seed=0, **options):
    bank = Bank(1000, gym.spaces.Box(0, 1000, (1,)), gym.spaces.Discrete(2), seed=seed, **options)
    bank.add_episode(np.arange(1001)[:, None], np.zeros(1000), np.zeros(1000), terminated=True)
    return bank


def draw(bank):
    return tuple(bank.sample(16).id.tolist())


class Batches(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        bank = Bank.load(self.source) if isinstance(self.source, os.PathLike) else self.source
        return (np.array(draw(bank)) for _ in range(2))


def two_epochs(source, method, torch_seed=0, **options):
    torch.manual_seed(torch_seed)
    loader = DataLoader(Batches(source), None, num_workers=2, multiprocessing_context=method, **options)
    return [tuple(batch.tolist()) for _ in range(2) for batch in loader]


@needs_fork
@pytest.mark.parametrize("kind", ["memory", "view", "reader", "loaded_there", "persistent"])
def test_each_forked_worker_and_epoch_draws_its_own_from_both_seeds(tmp_path, kind):
    def run(seed, torch_seed):
        source = new_bank(seed)
        if kind == "view":
            source = source.view(source.episodes)
        elif kind == "reader":
            source = Bank.open(tmp_path / "bank", readonly=True, seed=seed)
        elif kind == "loaded_there":
            source.save(source := tmp_path / "snapshot")
        return two_epochs(source, "fork", torch_seed, persistent_workers=kind == "persistent")

    new_bank(directory=tmp_path / "bank").close()
    first = run(0, 0)
    assert run(0, 0) == first
    assert len({*first, *run(1, 0), *run(0, 1)}) == 24


def test_each_spawned_worker_draws_its_own():
    torch.manual_seed(0)
    loader = DataLoader(Batches(new_bank()), None, num_workers=2, multiprocessing_context="spawn")
    assert len({tuple(batch.tolist()) for batch in loader} | {draw(new_bank())}) == 5


def in_a_child(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(function()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


@needs_fork
def test_forked_children_and_their_children_draw_their_own_and_leave_the_parents():
    def run():
        bank = new_bank()
        children = [in_a_child(lambda: draw(bank)) for _ in range(2)]
        grandchildren = [in_a_child(lambda: in_a_child(lambda: draw(bank))) for _ in range(2)]
        return [*children, *grandchildren, draw(bank)]

    found = run()
    assert len(set(found)) == 5 and run() == found
    assert found[-1] == draw(new_bank())


@needs_fork
def test_a_forked_child_does_not_repeat_what_its_parent_had_prefetched():
    batches = new_bank().batches(16)
    next(batches)

    def three():
        return {tuple(next(batches).id.tolist()) for _ in range(3)}

    assert len(in_a_child(three) | in_a_child(three) | three()) == 9


def sent_to_a_process(bank):
    return pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(bank))


COPIERS = [
    Bank.copy,
    copy.copy,
    copy.deepcopy,
    sent_to_a_process,
    lambda bank: bank.select(lambda episode: True),
    lambda bank: Bank.concatenate([bank]),
    lambda bank: bank.view(bank.episodes).copy(),
]


@pytest.mark.parametrize("on_disk", [False, True])
def test_each_copy_draws_its_own_and_leaves_its_sources(tmp_path, on_disk):
    def source():
        return Bank.open(tmp_path, readonly=True, seed=0) if on_disk else new_bank()

    def run():
        bank = source()
        return [draw(each) for each in [*(copier(bank) for copier in 2 * COPIERS), bank]]

    new_bank(directory=tmp_path).close()
    found = run()
    assert len(set(found)) == len(found) and run() == found
    assert found[-1] == draw(source())


def test_a_load_goes_on_where_the_save_stopped_unless_it_has_a_seed(tmp_path):
    bank = new_bank()
    draw(bank), bank.copy()
    bank.save(tmp_path / "bank")
    loaded = [Bank.load(tmp_path / "bank"), pickle.loads(pickle.dumps(bank)), bank]
    assert len({(draw(each.copy()), draw(each)) for each in loaded}) == 1
    assert draw(Bank.load(tmp_path / "bank", seed=7)) == draw(new_bank(7))
    with pytest.raises(ValueError, match="seed must be at least 0"):
        Bank.load(tmp_path / "bank", seed=-1)


def test_pickles_of_a_reader_draw_their_own_and_keep_its_own_gamma(tmp_path):
    writer = new_bank(directory=tmp_path)
    writer.flush()
    follower, reader = Bank.open(tmp_path, readonly=True, seed=0), Bank.open(tmp_path, readonly=True)
    reader.gamma = 0.5
    pickled = pickle.dumps([follower, reader])
    assert draw(pickle.loads(pickled)[0]) != draw(pickle.loads(pickled)[0])
    writer.gamma = 0.75
    writer.flush()
    assert [each.gamma for each in (follower, reader, *pickle.loads(pickled))] == [0.75, 0.5, 0.75, 0.5]
