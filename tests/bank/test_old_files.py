"""What each format version saved still opens, and can be added to."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from replaybank import Bank, Chunk, CompressedReplayBuffer
from replaybank.disk import snapshot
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
        ("version7/growing", saved.growing),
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
    ("name", "build"),
    [
        ("version4/bank", saved.small),
        *((f"version{v}/with_actors", saved.with_actors) for v in (6, 7)),
        ("version8/without_finals", saved.without_finals),
        ("version10/with_discounts", saved.with_discounts),
    ],
)
def test_snapshots(name, build):
    world = build()
    for each in world.twin.all if name.startswith(("version4", "version6")) else ():  # 7 first kept these
        each.final_reward = 0
    world.bank = Bank.load(DATA / f"{name}.snapshot")
    twin.assert_episodes(world.bank, world.twin.episodes())
    twin.assert_holds(world.bank, world.twin)
    twin.assert_holds(world.play(30).bank, world.twin)


def test_a_chunk_of_version_3_holds_episodes_with_no_final_observation():
    bank = World(40, fields=["mode"]).bank
    bank.add_chunk(Chunk.from_bytes((DATA / "chunks3" / "without_finals.chunk").read_bytes()))
    twin.assert_episodes(bank, saved.without_finals().twin.episodes()[:2])


def test_a_chunk_of_version_4_holds_several_rewards_and_discounts():
    bank = World(60, obs="vector", rewards=(2,)).bank
    bank.add_chunk(Chunk.from_bytes((DATA / "chunks4" / "with_discounts.chunk").read_bytes()))
    twin.assert_episodes(bank, saved.with_discounts().sent)


def test_version_11_and_a_chunk_of_version_5_hold_edges():
    bank = Bank.load(DATA / "version11" / "depth.snapshot")
    bank.add_chunk(Chunk.from_bytes((DATA / "chunks5" / "depth.chunk").read_bytes()))
    for number in (0, 1):
        assert np.array_equal(bank.episodes[number].obs[:], saved.depth()[1]["obs"])


def test_version_10_holds_priorities_as_they_were_given():
    bank = Bank.load(DATA / "version10" / "with_discounts.snapshot")
    assert bank.priorities([2, 3, 4]).tolist() == [1, 0.1, 0]


def test_an_earlier_version_gives_the_priorities_that_its_draws_had():
    path = DATA / "version3" / "prioritized.snapshot"
    old = snapshot.read(path)["bank"]["priorities"]
    bank = Bank.load(path)
    powers = bank.priorities(bank.ids) ** old["alpha"]
    assert np.array_equal(np.sort(powers.astype(np.float32)), np.sort(old["leaves"])) and np.ptp(powers)


def test_an_episode_pickled_in_version_4():
    old, new = (
        pickle.loads((DATA / "version4" / "episode.pkl").read_bytes()),
        World(30).play(30).bank.episodes[1],
    )
    assert twin.same((old.obs[:], old.reward, old.id), (new.obs[:], new.reward, new.id))


def test_version_7_holds_a_gamma_no_capacity_and_waiting_batches():
    bank, world = Bank.load(DATA / "version7" / "growing"), saved.growing()
    assert bank.gamma == 0.9 and bank.capacity is None
    resumed = bank.batches(3)
    assert all(twin.same(tuple(next(resumed)), tuple(next(world.batches))) for _ in range(4))


def actions(bank):
    return bank.get(bank.ids).action.ravel().tolist()


@pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")
def test_a_buffer_of_version_6_gives_its_gamma_and_the_environments_actions(tmp_path):
    folder = shutil.copytree(DATA / "version6" / "scaled", tmp_path / "buffer")
    reader = Bank.open(folder, readonly=True)
    for bank in (reader, Bank.load(folder)):
        assert actions(bank) == [2, -1, 0.5] and bank.gamma == 0.9
    buffer = CompressedReplayBuffer.open(folder, "cpu")
    assert buffer.actions.ravel().tolist() == [1, -0.5, 0.25, 0, 0] and buffer.normalize == "buffer"
    buffer.bank.close()
    assert actions(reader) == [2, -1, 0.5] and reader.gamma == 0.9


@pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")
def test_its_copy_on_disk_takes_new_actions_in_the_same_scale(tmp_path):
    folder = shutil.copytree(DATA / "version6" / "scaled_copy", tmp_path / "bank")
    reader = Bank.open(folder, readonly=True)
    assert actions(reader) == [2, -1, 0.5] * 6000
    with Bank.open(folder) as writer:
        writer.add_episode(np.eye(2, 1), [[1.5]], [0], terminated=True)
    for bank in (reader, Bank.open(folder)):
        assert actions(bank) == [2, -1, 0.5] * 6000 + [1.5]


def test_pickled_views_recorders_and_observation_arrays_of_version_6_open():
    parts = pickle.loads((DATA / "version6/parts.pkl").read_bytes())
    obs = np.arange(30, dtype=np.uint8).reshape(10, 3)
    for name in ("view", "on_cpu"):
        assert parts[name].get(parts[name].ids).obs.tolist() == obs[4:7].tolist()
        assert len(parts[name].copy()) == 3
    assert parts["mixture"].sample(4).obs.shape == (4, 3)
    assert parts["next_observations"][:3, 0].tolist() == obs[1:4].tolist()
    assert parts["rollout_observations"][:, 0].tolist() == obs[:3].tolist()
    parts["recorder"].add(obs[0], 1, 2.0, obs[1], True, False)
    bank = parts["view"].copy()
    assert bank.get(bank.add_chunk(parts["recorder"].take())).next_obs.tolist() == [obs[1].tolist()]
