"""A bad file gets an error that names it and its array, and leaves no target."""

import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest

from replaybank.datasets import read
from tests.datasets import files


def refused(path, message, **options):
    target = path.parent / "target"
    with pytest.raises(ValueError, match=message) as caught:
        read(path, directory=target, **options)
    assert path.name in str(caught.value) and not target.exists()


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    return path


def checkpoint(folder):
    folder.mkdir()
    ring = files.Dopamine(600)
    for step, frame in enumerate(np.random.default_rng(0).integers(1, 256, (400, 6, 6), np.uint8)):
        ring.add(frame, 0, 0, step % 10 == 9)
    ring.save(folder, 0)
    return folder


def test_files_that_are_cut_short(tmp_path):
    refused(cut(files.robomimic(tmp_path / "demo.hdf5")), "cut short")
    np.savez(tmp_path / "maze.npz", **files.ogbench_arrays())
    refused(cut(tmp_path / "maze.npz"), "cut short")
    cut(files.episode_folder(tmp_path / "buffer") / "20220101T000000_10_7.npz")
    refused(tmp_path / "buffer", "_10_7.npz is cut short")
    cut(checkpoint(tmp_path / "logs") / "$store$_observation_ckpt.0.gz")
    refused(tmp_path / "logs", "observation_ckpt.0.gz is cut short")
    (tmp_path / "logs" / "add_count_ckpt.0.gz").unlink()
    refused(tmp_path / "logs", "lacks .*add_count")
    store = files.write_zarr(tmp_path / "a.zarr", files.pusht_arrays())
    cut(store / "data/state/9.0")
    refused(store, "data/state is cut short")
    (store / "data/state/9.0").unlink()
    refused(store, "data/state has 11 of its 12 chunks")


def test_arrays_of_different_lengths(tmp_path):
    arrays = files.d4rl_arrays()
    for name in arrays.keys() - {"observations"}:
        refused(
            files.write_hdf5(tmp_path / "a.hdf5", arrays | {name: arrays[name][1:]}), f"{name} has 44 rows"
        )
    for write, name in (
        (files.robomimic, "data/demo_9/obs/eef_pos"),
        (files.maniskill, "traj_9/obs/agent/qpos"),
    ):
        with h5py.File(write(tmp_path / "b.h5"), "a") as file:
            del file[name]
            file[name] = files.states(0, 2)
        refused(tmp_path / "b.h5", f"{name} has 2 rows")
    np.savez(tmp_path / "maze.npz", **files.ogbench_arrays() | {"qpos": np.ones(3)})
    refused(tmp_path / "maze.npz", "qpos in maze.npz has 3 rows")
    ends = {"meta/episode_ends": np.array([3, 46])}
    refused(files.write_zarr(tmp_path / "a.zarr", files.pusht_arrays() | ends), "episode_ends .* at most 45")


def test_no_pickle_is_opened(tmp_path):
    np.savez(tmp_path / "maze.npz", **files.ogbench_arrays(), infos=np.array([{}], object))
    refused(tmp_path / "maze.npz", "infos in maze.npz holds a pickle")
    store = files.write_zarr(tmp_path / "a.zarr", files.pusht_arrays())
    described = store / "data/state/.zarray"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"filters": [{"id": "pickle"}]}))
    (store / "data/state/0.0").write_bytes(pickle.dumps(np.zeros((4, 2), np.float32)))
    refused(store, "data/state holds a pickle")
    assert len(read(store, keys=["img"])) == 45


def test_an_array_that_claims_too_much_is_not_allocated(tmp_path):
    arrays = files.ogbench_arrays()
    del arrays["observations"]
    np.savez(tmp_path / "maze.npz", **arrays)
    with (
        zipfile.ZipFile(tmp_path / "maze.npz", "a") as archive,
        archive.open("observations.npy", "w") as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (57, 1 << 40)}
        np.lib.format.write_array_header_1_0(file, header)
    refused(tmp_path / "maze.npz", "observations in maze.npz claims")
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for name in ("observations", "actions"):
            file.create_dataset(name, (1 << 40, 2), np.float32, chunks=(8, 2))
    refused(tmp_path / "a.hdf5", "actions claims")


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_links_to_other_files_are_not_followed(tmp_path, kind):
    other = str(files.write_hdf5(tmp_path / "other.hdf5", {"private": np.ones(45)}))
    with h5py.File(files.write_hdf5(tmp_path / "a.hdf5", files.d4rl_arrays()), "a") as file:
        if kind == "link":
            file["infos/linked"] = h5py.ExternalLink(other, "private")
        elif kind == "raw":
            file.create_dataset("infos/linked", (45,), np.uint8, external=[(other, 0, 45)])
        else:
            layout = h5py.VirtualLayout((45,), float)
            layout[:] = h5py.VirtualSource(other, "private", (45,))
            file.create_virtual_dataset("infos/linked", layout)
    refused(tmp_path / "a.hdf5", "infos/linked is a link")


def test_formats_and_keys_that_do_not_fit(tmp_path):
    (tmp_path / "notes.txt").write_text("no data")
    refused(tmp_path / "notes.txt", "none of the formats")
    path = files.robomimic(tmp_path / "both.hdf5")
    refused(path, "fits .'robomimic'", format="d4rl")
    refused(path, "no key 'depth'.*camera_image", keys=["depth"])
    refused(path, "capacity, 10", capacity=10)
    with h5py.File(path, "a") as file:
        file.update(files.d4rl_arrays())
    refused(path, "format=")
    with pytest.warns(UserWarning, match="observations"):
        assert len(read(path, format="robomimic")) == 45
    with pytest.raises(FileNotFoundError):
        read(tmp_path / "absent.hdf5")
