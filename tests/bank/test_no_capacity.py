"""A bank with no capacity grows, and drops nothing."""

import pickle
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank
from tests.bank import numbered, twin
from tests.bank.actors import Actor, whole_episode
from tests.bank.twin import World
from tests.interrupts import first_runs, interrupted

TWO = spaces.Discrete(2)


@pytest.mark.parametrize("obs", twin.OBSERVATIONS)
@pytest.mark.parametrize("vector", [(None, None), (3, "next_step"), (70, "same_step")], ids=str)
def test_it_holds_every_step(vector, obs):
    world = World(None, *vector, obs).play(600 // (vector[0] or 1))
    assert world.bank.capacity is None and world.bank.ids[0] == 0
    twin.assert_holds(world.bank, world.twin)
    twin.assert_episodes(world.bank, world.twin.episodes())


def test_for_env_takes_none():
    assert Bank.for_env(gym.make("CartPole-v1"), None).capacity is None


def test_an_episode_and_a_chunk_far_larger_than_the_bank_so_far():
    world = World(None, 2, "next_step", fields=["mode"], prioritized=True).play(3)
    arguments, options, tell = whole_episode(world, 300, {"long": True})
    world.bank.add_episode(*arguments, **options)
    tell(world.twin, "episodes")
    Actor(world.bank, 4, "same_step", "stack", ["mode"], 1).play(300).send(world.bank, world.twin)
    twin.assert_holds(world.play(40).bank, world.twin)
    twin.assert_episodes(world.bank, world.twin.episodes())
    assert set(world.bank.sample(2 * len(world.bank)).id) == set(world.bank.ids)


def test_it_draws_what_a_bank_with_room_to_spare_does():
    world = World(None, 3, "next_step", prioritized=True)
    banks = world.bank, World(4096, 3, "next_step", prioritized=True).bank
    for _ in range(8):
        steps = [world.step()[0] for _ in range(25)]
        for bank in banks:
            for step in steps:
                bank.add(*step)
            ids = bank.sample(30).id
            bank.update_priorities(ids, ids % 7)
        for draw in (Bank.sample, Bank.sample_windows, partial(Bank.sample_sequences, length=3)):
            assert twin.same(*(draw(bank, 40) for bank in banks))


def test_what_was_taken_from_it_outlasts_its_growth():
    world = World(None, prioritized=True).play(40)
    bank = world.bank
    episode, view, tensors = bank.episodes[0], bank.view(bank.episodes), bank.on("cpu")
    before, batches = (episode.obs[:], view.get(view.ids)), bank.batches(20)
    for reader in (view, tensors):
        reader.sample(5)
    next(batches)
    world.play(300)
    assert twin.same(before, (episode.obs[:], view.get(view.ids)))
    bank.update_priorities([1, 300], [1e9, 1e20])
    assert set(view.sample(9).id) == {1} and set(tensors.sample(9).id.tolist()) == {300}
    assert np.array_equal(tensors.get(bank.ids).obs, bank.get(bank.ids).obs)
    twin.assert_batch(bank, next(batches), world.twin)


def test_copies_have_none_if_a_source_has_none():
    endless, bounded = World(None).play(100).bank, World(50).play(100).bank
    view = endless.view(endless.episodes)
    for bank in (
        endless.copy(),
        view.copy(),
        endless.select(len),
        Bank.concatenate([bounded, endless]),
        bounded.copy(capacity=None),
        pickle.loads(pickle.dumps(endless)),
    ):
        assert bank.capacity is None
        world, held = World(9), len(bank)
        world.bank = bank
        assert len(world.play(200).bank) == held + 200
    assert len(Bank.concatenate([bounded, endless])) == 150
    assert np.array_equal(endless.copy(capacity=30).get(range(30)).obs, endless.get(range(70, 100)).obs)


def test_its_memory_follows_what_it_holds():
    bank = Bank(None, spaces.Box(0, 1, (4,)), TWO, prioritized=True)
    assert bank.nbytes < 10_000
    bank.add_episode(np.zeros((5001, 4)), np.zeros(5000, int), np.zeros(5000), terminated=True)
    assert bank.nbytes < 2 * 5000 * 50


@pytest.mark.parametrize("obs", ["stack", "vector"])
def test_an_interrupt_while_it_grows_loses_nothing(obs):
    world = World(None, obs=obs, fields=["mode"], prioritized=True).play(64)
    full, (arguments, fields, real) = pickle.dumps(world.bank), world.step()
    world.record(real)
    size = world.bank.nbytes
    lines = first_runs(partial(world.bank.add, *arguments, **fields), "bank")
    assert world.bank.nbytes > size
    for line in lines:
        bank = pickle.loads(full)
        interrupted(partial(bank.add, *arguments, **fields), line)
        bank = pickle.loads(pickle.dumps(bank)) if line % 2 else bank
        if len(bank) == 64:
            bank.add(*arguments, **fields)
        twin.assert_holds(bank, world.twin)
        assert len(set(bank.sample(130).id)) == 65


def test_another_thread_samples_while_it_grows():
    bank = numbered.add(numbered.new(None, None, prioritized=True), 5)
    adding = threading.Thread(target=numbered.add, args=(bank, 2100))
    adding.start()
    while adding.is_alive():
        batch = bank.sample(16)
        numbered.check(batch)
        numbered.update(bank, batch.id, 1)
        bank.update_priorities(batch.id, batch.id)
    assert len(bank) == 2105
    numbered.check_bank(bank)
