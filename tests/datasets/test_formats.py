"""Each format gives the episodes that were written."""

import shutil

import gymnasium as gym
import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from replaybank import Bank
from replaybank.datasets import read
from tests.datasets import files
from tests.datasets.files import LENGTHS, actions, images, rewards, states

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def numbered(bank):
    assert [len(episode) for episode in bank.episodes] == LENGTHS and bank.capacity is None
    for number, episode in enumerate(bank.episodes):
        assert_array_equal(episode.action, actions(number, len(episode)))
        yield number, len(episode), episode


@pytest.mark.parametrize("has_next_obs", [True, False])
def test_robomimic(tmp_path, has_next_obs):
    bank = read(files.robomimic(tmp_path / "low dim.hdf5", has_next_obs))
    for number, steps, episode in numbered(bank):
        assert episode.has_final_obs == has_next_obs and episode.terminated == (steps > 3)
        assert_array_equal(episode.obs[:]["camera_image"], images(number, steps + has_next_obs))
        assert_array_equal(episode.reward, rewards(number, steps))
        assert_array_equal(episode.fields["dones"], np.arange(steps) >= 3)
        assert_array_equal(episode.fields["states"], states(number, steps, 5))
        assert episode.meta["splits"] == ["valid"] * (number in (1, 10))
        assert episode.meta["num_samples"] == steps and "Lift" in episode.meta["dataset"]["env_args"]
    assert list(read(tmp_path / "low dim.hdf5", keys=["eef_pos"]).observation_space) == ["eef_pos"]


def test_liberos_observation_follows_its_action(tmp_path):
    path = files.robomimic(tmp_path / "demo.hdf5", has_next_obs=False)
    with h5py.File(path, "a") as file:
        file["data"].attrs["problem_info"] = '{"language_instruction": "open the drawer"}'
    with pytest.warns(UserWarning, match="demo_2 has no steps"):
        bank = read(path)
    episode = bank.episodes[1]
    assert len(bank) == sum(LENGTHS) - len(LENGTHS) and episode.terminated
    assert_array_equal(episode.obs[:]["eef_pos"], states(1, 5))
    assert_array_equal(episode.action, actions(1, 5)[1:])
    assert_array_equal(episode.reward, rewards(1, 5)[1:])
    assert_array_equal(episode.meta["first_row"]["action"], actions(1, 5)[0])


def test_an_attribute_too_large_for_meta_is_named(tmp_path):
    path = files.robomimic(tmp_path / "demo.hdf5")
    with h5py.File(path, "a") as file:
        file["data/demo_1"].attrs["model_file"] = "x" * 70_000
    with pytest.warns(UserWarning, match="model_file"):
        assert ["model_file" in episode.meta for episode in read(path).episodes[:2]] == [True, False]


def test_maniskill(tmp_path):
    path = files.maniskill(tmp_path / "trajectory.rgb.h5")
    for number, steps, episode in numbered(read(path)):
        assert_array_equal(episode.obs[:]["sensor_data"]["base"]["rgb"], images(number, steps + 1))
        assert_array_equal(episode.reward, rewards(number, steps))
        assert_array_equal(episode.fields["terminated_"], np.arange(steps) == 2)
        cube = states(number, steps + 1, 13)
        assert_array_equal(episode.fields["env_states"]["actors"]["cube"], cube[:-1])
        assert_array_equal(episode.fields["next_env_states"]["actors"]["cube"], cube[1:])
        assert episode.terminated == (steps == 3) and episode.meta["episode_seed"] == 7 * number
    assert list(read(path, keys=["sensor_data/base/rgb"]).observation_space) == ["sensor_data"]
    only_states = read(files.maniskill(tmp_path / "trajectory.h5", has_obs=False))
    assert_array_equal(only_states.episodes[1].obs[:]["actors"]["cube"], states(1, 6, 13))


@pytest.mark.parametrize("form", ["plain", "zip", "zip of the folder", "big-endian", "cut off", "version 3"])
def test_diffusion_policy(tmp_path, form):
    arrays = files.pusht_arrays()
    if form == "version 3" and zarr.__version__.startswith("2."):
        pytest.skip("zarr 2 does not know it")
    if form == "big-endian":
        arrays = {name: array.astype(array.dtype.newbyteorder(">")) for name, array in arrays.items()}
    if form == "cut off":
        arrays["meta/episode_ends"] = arrays["meta/episode_ends"][:-1]
    path = files.write_zarr(tmp_path / "push t.zarr", arrays, version=3 if form == "version 3" else 2)
    (path / "data" / ".DS_Store").write_bytes(b"\0")
    if form.startswith("zip"):
        path = shutil.make_archive(path, "zip", *([path] if form == "zip" else [tmp_path, path.name]))
    bank = read(path)
    assert bank.observation_space["img"] == gym.spaces.Box(0, 255, (12, 12, 3), np.uint8)
    for number, steps, episode in numbered(bank):
        assert not (episode.has_final_obs or episode.terminated or episode.reward.any())
        assert_array_equal(episode.obs[:]["img"], images(number, steps))
        assert_array_equal(episode.obs[:]["state"], states(number, steps))


def test_images_with_a_late_fraction_stay_floats(tmp_path, monkeypatch):
    monkeypatch.setattr("replaybank.bank.making.flat._READ_BYTES", 1)
    arrays = files.pusht_arrays()
    arrays["data/img"][-1, 0, 0, 0] = 0.5
    with read(files.write_zarr(tmp_path / "a.zarr", arrays), directory=tmp_path / "bank") as bank:
        assert_array_equal(np.concatenate([each.obs[:]["img"] for each in bank.episodes]), arrays["data/img"])


def test_umis_action_is_its_pose(tmp_path):
    pose = files.joined(actions)
    arrays = {"meta/episode_ends": np.cumsum(LENGTHS), "meta/task": np.arange(12) * 2}
    for column, name in enumerate(["eef_pos", "eef_rot_axis_angle", "gripper_width"]):
        arrays[f"data/robot0_{name}"] = pose[:, column : column + 1]
    for number, _, episode in numbered(read(files.write_zarr(tmp_path / "umi.zarr", arrays))):
        assert episode.meta == {"task": 2 * number}


@pytest.mark.parametrize("form", ["plain", "no timeouts", "no next", "float flags", "big-endian"])
def test_d4rl(tmp_path, form):
    arrays = files.d4rl_arrays()
    arrays.pop({"no timeouts": "timeouts", "no next": "next_observations"}.get(form), None)
    if form == "float flags":
        arrays |= {name: np.float32(arrays[name])[:, None] for name in ("terminals", "timeouts", "rewards")}
    if form == "big-endian":
        arrays = {name: array.astype(array.dtype.newbyteorder(">")) for name, array in arrays.items()}
    bank = read(files.write_hdf5(tmp_path / "hopper.hdf5", arrays | {"metadata/algorithm": "SAC"}))
    assert bank.observation_space == gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    for number, steps, episode in numbered(bank):
        assert_array_equal(episode.obs[:], states(number, steps + (form != "no next")))
        assert_array_equal(episode.reward, rewards(number, steps))
        assert_array_equal(episode.fields["infos"]["qpos"], 2 * states(number, steps))
        assert episode.terminated == (number % 2 == 1 and number < 11)
        assert episode.meta == {"metadata": {"algorithm": "SAC"}}


def test_d4rl_with_repeated_terminals_and_no_timeouts(tmp_path):
    arrays = {"observations": states(0, 12), "actions": actions(0, 12), "metadata/policy/bias": np.ones(3)}
    path = files.write_hdf5(tmp_path / "maze.hdf5", arrays | {"terminals": np.isin(np.arange(12), [1, 2])})
    with pytest.warns(UserWarning, match="metadata"):
        assert [len(episode) for episode in read(path, time_limit=4).episodes] == [2, 1, 4, 4, 1]
        with pytest.warns(UserWarning, match="time_limit"):
            assert [len(episode) for episode in read(path).episodes] == [2, 1, 9]


@pytest.mark.parametrize("form", ["plain", "by column", "cut off"])
def test_ogbench(tmp_path, form):
    arrays = files.ogbench_arrays()
    arrays["terminals"][-1] = form != "cut off"
    if form == "by column":
        arrays = {name: np.asfortranarray(array) for name, array in arrays.items()}
    np.savez_compressed(tmp_path / "maze.npz", **arrays)
    for number, steps, episode in numbered(read(tmp_path / "maze.npz")):
        assert not episode.terminated
        assert_array_equal(episode.obs[:], images(number, steps + 1))
        assert_array_equal(episode.fields["next_qpos"], states(number, steps + 1)[1:])


@pytest.mark.parametrize("is_dreamer", [False, True])
def test_a_folder_of_episodes(tmp_path, is_dreamer):
    folder = files.episode_folder(tmp_path / "buffer [1]", is_dreamer)
    for stray in ("notes.txt", "._20220101T000000_0_3.npz"):
        (folder / stray).write_text("stray")
    for number, steps, episode in numbered(read(folder)):
        assert_array_equal(
            episode.obs[:]["image"] if is_dreamer else episode.obs[:], images(number, steps + 1)
        )
        assert_array_equal(episode.reward, rewards(number, steps))
        assert episode.terminated == (number % 2 == 1)
        if not is_dreamer:
            assert_array_equal(episode.fields["physics"], states(number, steps))
            assert episode.fields["discount"].tolist() == [1] * (steps - 1) + [not episode.terminated]


def test_an_episode_files_discount_is_the_steps_own(tmp_path):
    rows = np.ones((4, 1), np.float32)
    np.savez(tmp_path / "0.npz", observation=rows, action=rows, reward=rows, discount=[1, 0.5, 0.25, 1])
    bank = read(tmp_path, gamma=1)
    assert bank.fields == {} and bank.get(bank.ids).discount.tolist() == [0.5, 0.25, 1]


def play(ring, steps, rng, after_step=lambda: None, has_time_limit=False):
    for _ in range(steps):
        ends = rng.random() < 0.1
        frame = rng.integers(1, 256, (6, 6), np.uint8)
        ring.add(frame, rng.integers(4), rng.integers(2), ends, has_time_limit and rng.random() < 0.1)
        after_step()


def assert_played(bank, played):
    _, stacks, taken, earned, terminals = map(np.array, zip(*played, strict=True))
    assert_array_equal(np.concatenate([episode.obs[:] for episode in bank.episodes]), stacks)
    held = bank.get(bank.ids)
    assert_array_equal(held.action, taken)
    assert_array_equal(held.reward, earned)
    assert_array_equal(held.terminated, terminals)
    is_first = ~stacks[..., 2].any(axis=(1, 2))
    assert len(bank.episodes) == 1 + is_first[1:].sum()


@pytest.mark.parametrize("has_time_limit", [False, True])
@pytest.mark.parametrize("steps", [20, *range(100, 140, 3)])
def test_dopamines_ring(tmp_path, steps, has_time_limit):
    ring = files.Dopamine(50)
    play(ring, steps, np.random.default_rng(0), has_time_limit=has_time_limit)
    ring.save(tmp_path, 0)
    if has_time_limit:
        (tmp_path / "episode_end_indices_ckpt.0.gz").write_bytes(b"a pickle, which is never opened")
    oldest = ring.count - 50 + (ring.count % 50 == 49)
    assert_played(read(tmp_path), [step for step in ring.played if step[0] >= oldest + 3])


def test_dopamines_checkpoints_join_up_and_nothing_comes_twice(tmp_path):
    ring = files.Dopamine(50)
    rng = np.random.default_rng(1)
    for number in range(12):
        play(ring, 15, rng)
        ring.save(tmp_path, number)
    assert_played(read(tmp_path), ring.played)
    assert_played(read(tmp_path / "$store$_action_ckpt.1.gz"), ring.played[:30])


def test_dqn_replay_saves_one_row_before_the_rings_end(tmp_path):
    ring = files.Dopamine(50)
    frames = np.random.default_rng(2).integers(1, 256, (146, 6, 6), np.uint8)
    for frame in frames:
        ring.add(frame, 1, 0, False)
        if ring.count % 50 == 49:
            ring.save(tmp_path, ring.count // 50)
    assert_played(read(tmp_path), ring.played)
    assert_played(read(tmp_path / "$store$_observation_ckpt.2.gz"), ring.played[100:])


def test_minari(tmp_path, monkeypatch):
    adapter = pytest.importorskip("replaybank.adapters.minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    arrays = files.d4rl_arrays()
    source = Bank.from_arrays(arrays["observations"], arrays["actions"], next_obs=arrays["next_observations"])
    adapter.export_dataset(source, "walk/random-v0")
    for number, steps, episode in numbered(read(tmp_path / "walk" / "random-v0")):
        assert_array_equal(episode.obs[:], states(number, steps + 1))
    (tmp_path / "walk/random-v0/data/metadata.json").write_text('{"env_spec": "{}"}')
    with pytest.raises(ValueError, match="would run the environment"):
        read(tmp_path / "walk" / "random-v0")
