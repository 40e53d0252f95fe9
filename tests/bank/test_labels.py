"""`stats`, `returns_to_go`, `meta` and `add_field`."""

import errno
import os
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank, CompressedReplayBuffer, Mixture, _files
from tests.bank import saved, twin
from tests.bank.twin import World

on_disk = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")


def of_states(states):
    bank = Bank(None, spaces.Box(-np.inf, np.inf, states.shape[1:], states.dtype), spaces.Discrete(2))
    zeros = np.zeros(len(states), int)
    bank.add_episode(states, zeros, zeros + 1, terminated=True, has_final_obs=False)
    return bank


@pytest.mark.parametrize("steps", [1, 2, 101, 257, 30_001])
def test_stats_are_numpys_however_the_values_lie(steps):
    noise = np.random.default_rng(0).normal(size=steps)
    states = np.stack([noise, noise + 1e6, np.arange(steps), -np.arange(steps), np.ones(steps)], axis=1)
    twin.assert_stats_of(states, of_states(states).stats()["obs"])


def test_stats_of_nested_spaces_views_scaled_actions_and_nothing():
    world = World(300, 2, "next_step", "nested", "nested", ("latent", "mode")).play(200)
    twin.assert_stats(world.bank, world.twin.held)
    twin.assert_stats(world.bank.view(world.bank.episodes[:1]).on("cpu"), world.twin.episodes()[0])
    assert saved.scaled(scaled_actions=True).bank.stats()["action"].max == 2
    with pytest.raises(ValueError, match="no transitions"):
        World(9).bank.stats()


def test_a_nan_spoils_only_its_own_entry():
    states = np.ones((500, 3))
    states[7, :2] = np.nan, np.inf
    stats = of_states(states).stats()["obs"]
    assert np.isnan([each[0] for each in stats]).all()
    assert (stats.max[1], stats.q99[1], stats.std[2]) == (np.inf, 1, 0)


def test_returns_follow_every_change_after_they_were_kept():
    world = World(50, obs="vector", end=0).play(4)
    bank = world.bank

    def check(gamma):
        expected = [world.twin.return_to_go(id, gamma) for id in bank.ids]
        for _ in range(3):
            np.testing.assert_allclose(bank.returns_to_go(bank.ids[None], gamma=gamma), [expected], 1e-6)

    check(1)
    check(0.5)
    bank.update([3], reward=[0.25])
    world.twin.all[3].reward = 0.25
    check(0.5)
    world.play(60)
    check(0.5)
    assert bank.returns_to_go([]).shape == (0,) and bank.meta([]) == []
    for method in (bank.returns_to_go, bank.meta):
        with pytest.raises(KeyError, match="no transition with the id 0"):
            method([0])


def test_returns_follow_edits_to_an_sb3_buffers_array():
    buffer = saved.scaled()
    rewards = buffer.rewards
    for value in (1, 2, 3):
        rewards[:] = value
        assert buffer.bank.returns_to_go([0], gamma=1) == 3 * value


def add_fields(world):
    for name, fill in (("latent", 0.5), ("mode", 2)):
        space = world.fields[name] = twin.FIELDS[name]
        world.bank.add_field(name, space, fill=fill)
        for each in world.twin.all:
            each.fields[name] = np.full(space.shape, fill, space.dtype)


@on_disk
@pytest.mark.parametrize("capacity", [30, None])
def test_readers_and_later_writers_see_a_new_field(tmp_path, capacity):
    world = World(capacity, directory=tmp_path).play(50)
    world.bank.flush()
    reader = Bank.open(tmp_path, readonly=True)
    view = reader.view(ids=[45])
    add_fields(world)
    world.bank.update([45], latent=np.ones((1, 80)))
    world.twin.all[45].fields["latent"] = np.ones(80, np.float32)
    twin.assert_holds(world.bank, world.twin)
    world.bank.flush()
    for bank in (reader, pickle.loads(pickle.dumps(world.bank)), pickle.loads(pickle.dumps(reader))):
        twin.assert_holds(bank, world.twin)
    assert view.sample(1).fields["latent"].all()
    world.play(320).bank.close()
    with Bank.open(tmp_path) as world.bank:
        world.play(3)
    twin.assert_holds(reader, world.twin)
    for bank in (reader, world.bank):
        with pytest.raises(ValueError, match=r"read-only|closed"):
            bank.add_field("late", spaces.Discrete(2))


@on_disk
def test_a_full_disk_leaves_no_trace_of_the_field(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    world = World(30, directory=tmp_path).play(9)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="changed nothing"):
        patch.setattr(_files.Descriptor, "write_at", full)
        add_fields(world)
    assert not world.bank.fields and not list(tmp_path.glob("*.rows"))
    world.fields.clear()
    add_fields(world.play(2))
    world.bank.close()
    twin.assert_holds(Bank.load(tmp_path), world.twin)


def test_prefetching_mixtures_and_recorders_after_a_new_field():
    world = World(30).play(9)
    bank = world.bank
    mixture = Mixture([bank, bank.copy()], [1, 1])
    old = bank.recorder()
    old.add(*world.step()[0])
    batches = bank.batches(4)
    next(batches)
    add_fields(world)
    assert list(next(pickle.loads(pickle.dumps(bank)).batches(4)).fields) == ["latent", "mode"]
    twin.assert_batch(bank, next(batches), world.twin)
    with pytest.raises(ValueError, match="add_field on each"):
        mixture.sample(4)
    with pytest.raises(ValueError, match="other spaces"):
        bank.add_chunk(old.take())


@pytest.mark.parametrize(
    ("name", "space", "fill", "words"),
    [
        ("mode", spaces.Discrete(2), 0, "already has"),
        ("reward", spaces.Discrete(2), 0, "reserved"),
        ([], spaces.Discrete(2), 0, "Use a string"),
        ("new", spaces.Text(4), 0, "Cannot store"),
        ("new", spaces.Discrete(2, start=1), 0, "fill holds a value outside"),
        ("new", spaces.Discrete(2), 0.5, "lose data"),
        ("new", spaces.Box(0, 1, (2,)), [0, 0, 0], "fill has shape"),
    ],
)
def test_a_bad_field_changes_nothing(name, space, fill, words):
    world = World(9, fields=["mode"]).play(3)
    with pytest.raises(ValueError, match=words):
        world.bank.add_field(name, space, fill=fill)
    twin.assert_holds(world.play(1).bank, world.twin)


def test_a_nested_field_and_an_sb3_buffers_bank():
    bank = World(9).play(3).bank
    space = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3))
    bank.add_field("pair", space, fill={"a": [np.nan, 1], "b": 2})
    np.testing.assert_equal(bank.get([1]).fields["pair"], {"a": [[np.nan, 1]], "b": [2]})
    with pytest.raises(ValueError, match="read-only"):
        CompressedReplayBuffer(5, space["a"], space["b"], "cpu").bank.add_field("pair", space)
