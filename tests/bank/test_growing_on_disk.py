"""A bank on disk with no capacity: its files grow under its readers, and a crash may come at any point."""

import itertools
import os
import shutil

import numpy as np
import pytest

from replaybank import Bank
from tests.bank import numbered, twin
from tests.bank.numbered import check, check_bank, check_episode
from tests.bank.test_disk_failures import files_of_at_most, quick_disk, versions  # noqa: F401
from tests.bank.twin import World
from tests.interrupts import first_runs, interrupted

pytestmark = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")


@pytest.mark.parametrize("obs", ["stack", "nested", "vector"])
def test_it_drops_nothing_across_flushes_and_writers(tmp_path, obs):
    world = World(None, 3, "next_step", obs, fields=["latent", "mode"], prioritized=True, directory=tmp_path)
    world.twin.capacity = 10**9
    reader = Bank.open(tmp_path, readonly=True)
    for turn, steps in enumerate([1, 30, 5, 200, 150]):
        bank = world.play(steps).bank
        bank.update([turn], latent=np.ones((1, 80)))
        world.twin.all[turn].fields["latent"] = np.ones(80, np.float32)
        if turn % 2:
            bank.close()
            world.bank = Bank.open(tmp_path)
        else:
            bank.flush()
        for each in (world.bank, reader):
            twin.assert_holds(each, world.twin)
    for each in (reader, Bank.load(tmp_path), reader.copy(directory=tmp_path / "copy")):
        assert each.capacity is None and len(each) == len(world.twin.all)
        twin.assert_episodes(each, world.twin.episodes())


def test_readers_go_on_while_it_grows_and_a_crash_leaves_the_last_flush(tmp_path):
    folder = tmp_path / "bank"
    writer = numbered.add(numbered.new(folder, None), 60)
    writer.flush()
    numbered.update(writer, [5], 4)
    writer.flush()
    reader = Bank.open(folder, readonly=True)
    view, episodes = reader.view(reader.episodes[:2]), reader.episodes
    with writer._ring.writing:  # which keeps a background flush out
        numbered.update(numbered.add(writer, 600), [5, 500], 2)
        crashed = Bank.open(shutil.copytree(folder, tmp_path / "crashed"))
        for bank in (reader, Bank.open(folder, readonly=True), crashed):
            check_bank(bank)
            assert len(bank) == 60 and versions(bank, [5]) == {0.5}
    writer.flush()
    assert len(reader) == 660 and versions(reader, [5, 500]) == {0.25}
    check(view.sample(20))
    check_episode(episodes[3])
    numbered.update(numbered.add(crashed, 1200), [6, 1000], 1)
    crashed.close()
    check_bank(again := Bank.open(crashed.directory))
    assert len(again) == 1260 and versions(again, [6, 1000]) == {0.125}


def test_growth_that_the_disk_refuses_changes_nothing(tmp_path):
    bank = numbered.add(numbered.new(tmp_path, None), 64)
    with files_of_at_most(1000), pytest.raises(OSError, match=f"Could not write to {tmp_path}"):
        numbered.add(bank, 1)
    assert len(bank) == 64
    numbered.add(bank, 400).close()
    check_bank(Bank.open(tmp_path))


def test_interrupted_growth_leaves_a_bank_that_is_flushed_and_goes_on(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())
    numbered.add(numbered.new(full := next(folders), None, prioritized=True), 64).close()

    def about_to_grow():
        bank = Bank.open(shutil.copytree(full, next(folders)))
        numbered.update(bank, [3], 4)
        return bank

    bank = about_to_grow()
    for line in first_runs(lambda: bank._ring._grow(65))[::2]:  # noqa: B023
        bank = about_to_grow()
        interrupted(lambda: bank._ring._grow(65), line)  # noqa: B023
        bank.flush()
        check_bank(reader := Bank.open(bank.directory, readonly=True))
        if line % 2:
            bank.close()
            bank = Bank.open(bank.directory)
        numbered.add(bank, 70).close()
        check_bank(reader)
        assert len(reader) == 134 and versions(reader, [3]) == {0.5}


def test_a_reader_that_is_added_to_does_not_grow(tmp_path):
    numbered.add(writer := numbered.new(tmp_path, None), 64).flush()
    reader = Bank.open(tmp_path, readonly=True)
    sizes = [path.stat().st_size for path in sorted(tmp_path.iterdir())], reader.nbytes
    with pytest.raises(ValueError, match="read-only"):
        numbered.add(reader, 1)
    assert sizes == ([path.stat().st_size for path in sorted(tmp_path.iterdir())], reader.nbytes)
    numbered.add(writer, 1).flush()
    check_bank(reader)
