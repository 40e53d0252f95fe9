"""Whichever write a full disk refuses, a call that adds stores all of its steps or none."""

import errno
import itertools
import os
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import pytest

from replaybank import Bank
from replaybank.disk import snapshot
from tests.bank import numbered, twin
from tests.bank.test_disk_failures import files_of_at_most, quick_disk  # noqa: F401
from tests.bank.twin import World
from tests.interrupts import first_runs, interrupted

pytestmark = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")


@contextmanager
def room_for(writes):
    left = itertools.count(writes, -1)

    def until_full(write):
        def limited(*args):
            if next(left) <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(*args)

        return limited

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", until_full(os.pwrite))
        patch.setattr(snapshot, "save_file", until_full(snapshot.save_file))
        yield


def until_it_fits(call, world):
    """Give it room for one more write each time. Gives its result, and how often it failed."""
    for writes in itertools.count():
        try:
            with room_for(writes):
                return call(), writes
        except OSError as error:
            assert "This call changed nothing" in str(error)
        twin.assert_holds(world.bank, world.twin)


@pytest.mark.parametrize("capacity", [60, 400, None])
@pytest.mark.parametrize(
    ("n_envs", "mode"), [(None, None), (3, "disabled"), (3, "next_step"), (3, "no_final_obs")]
)
def test_extend_stores_all_or_none(tmp_path, capacity, n_envs, mode):
    options = {"fields": ["latent", "mode"], "prioritized": True, "directory": tmp_path}
    world = World(capacity, n_envs, mode, "nested", **options)
    world.twin.capacity = capacity or 10**9
    for count in (5, 330 // (n_envs or 1), 2, 30):
        arguments, fields, real = world.play(3).many_steps(count)
        first = len(world.twin.all)
        ids, failures = until_it_fits(lambda: world.bank.extend(*arguments, **fields), world)  # noqa: B023
        world.record(real)
        assert failures and ids[ids >= 0].tolist() == list(range(first, len(world.twin.all)))
        twin.assert_holds(world.bank, world.twin)
    world.play(3).bank.close()
    twin.assert_holds(Bank.open(tmp_path), world.twin)
    twin.assert_episodes(Bank.open(tmp_path), world.twin.episodes())


def test_extend_stores_nothing_when_a_real_file_cannot_grow(tmp_path):
    world = World(400, fields=["latent"], directory=tmp_path).play(10)
    arguments, fields, _ = world.many_steps(200)
    with files_of_at_most(20_000), pytest.raises(OSError, match="changed nothing"):
        world.bank.extend(*arguments, **fields)
    twin.assert_holds(world.bank, world.twin)


def test_a_repeated_extend_still_knows_of_the_resets_between_its_steps(tmp_path):
    env, steps = gym.make("FrozenLake-v1", is_slippery=False), []
    bank = Bank.for_env(env, 100, fields={"large": gym.spaces.Box(0, 1, (99,))}, directory=tmp_path)
    for _ in range(3):
        obs, _ = env.reset()
        for _ in range(2):
            next_obs, reward, terminated, truncated, _ = env.step(0)  # into the wall
            steps.append((obs, 0, reward, next_obs, terminated, truncated))
    with room_for(0), pytest.raises(OSError):
        bank.extend(*twin.stacked(steps), large=np.zeros((6, 99)))
    bank.extend(*twin.stacked(steps), large=np.zeros((6, 99)))
    assert list(map(len, bank.episodes)) == [2, 2]


def test_an_interrupted_extend_stores_all_or_none(tmp_path):
    world = World(40, 2, "next_step", fields=["latent"], directory=tmp_path).play(30)
    arguments, fields, real = world.many_steps(6)
    lines = first_runs(lambda: world.bank.extend(*arguments, **fields), "bank")
    for line in [*lines[::3], *range(lines[-1] - 600, lines[-1], 15)]:
        world.record(real)
        arguments, fields, real = world.many_steps(6)
        newest = world.bank.ids[-1]
        interrupted(lambda: world.bank.extend(*arguments, **fields), line)  # noqa: B023
        if world.bank.ids[-1] == newest:
            world.bank.extend(*arguments, **fields)
    world.record(real)
    twin.assert_holds(world.bank, world.twin)


def test_a_vectors_step_is_stored_whole_or_not_at_all(tmp_path):
    world, failures = World(60, 4, "next_step", "nested", fields=["latent"], directory=tmp_path), []
    for _ in range(80):
        arguments, fields, real = world.step()
        failures.append(until_it_fits(lambda: world.bank.add(*arguments, **fields), world)[1])  # noqa: B023
        world.record(real)
    twin.assert_holds(world.bank, world.twin)
    assert max(failures) > 1


@pytest.mark.parametrize("as_chunk", [False, True])
@pytest.mark.parametrize("capacity", [100, 400, None])
def test_an_episode_or_a_chunk_is_stored_whole_or_not_at_all(tmp_path, capacity, as_chunk):
    bank = numbered.add(numbered.new(tmp_path, capacity), 50)
    before, recorder, ids = bank.get(bank.ids), bank.recorder(), np.arange(50, 350)
    episode = numbered.picture(np.arange(50, 351)), ids % 5, ids
    others = {"large": numbered.rows(ids, 80), "small": numbered.rows(ids, 1), "terminated": True}
    recorder.add_episode(*episode, **others)
    chunk = recorder.take()
    for writes in itertools.count():
        try:
            with room_for(writes):
                added = bank.add_chunk(chunk) if as_chunk else bank.add_episode(*episode, **others)
            break
        except OSError:
            assert twin.same(tuple(bank.get(bank.ids)), tuple(before))
    bank.close()
    numbered.check_bank(again := Bank.open(tmp_path))
    assert writes and added.tolist() == ids.tolist() and again.ids[-1] == 349
