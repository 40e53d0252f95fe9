"""What each format version saved still opens, and can be added to."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

from replaybank import Bank
from tests.bank import saved, twin
from tests.bank.twin import World

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")
@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("version3/folder", saved.small),
        ("version4/folder", saved.updated),  # killed halfway through its update
        ("version5/updated", saved.updated),
        ("version5/patched", saved.patched),
    ],
)
def test_folders(tmp_path, name, build):
    folder, world = shutil.copytree(DATA / name, tmp_path / "bank"), build()
    reader = Bank.open(folder, readonly=True)
    for bank in (reader, Bank.load(folder)):
        twin.assert_holds(bank, world.twin)
    with Bank.open(folder) as world.bank:
        twin.assert_holds(world.bank, world.twin)
        twin.assert_holds(world.play(7).bank, world.twin)
    for bank in (reader, Bank.open(folder)):
        twin.assert_holds(bank, world.twin)
    assert not [*folder.glob("*.field"), *folder.glob("*.journal")]


@pytest.mark.parametrize(
    ("name", "build"), [("version4/bank", saved.small), ("version6/with_actors", saved.with_actors)]
)
def test_snapshots(name, build):
    world = build()
    world.bank = Bank.load(DATA / f"{name}.snapshot")
    twin.assert_episodes(world.bank, world.twin.episodes())
    twin.assert_holds(world.bank, world.twin)
    twin.assert_holds(world.play(30).bank, world.twin)


def test_an_episode_pickled_in_version_4():
    old, new = (
        pickle.loads((DATA / "version4" / "episode.pkl").read_bytes()),
        World(30).play(30).bank.episodes[1],
    )
    assert twin.same((old.obs[:], old.reward, old.id), (new.obs[:], new.reward, new.id))
