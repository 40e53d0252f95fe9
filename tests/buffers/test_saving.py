"""Snapshots and pickles: they open for ever, and are never half written."""

import os
import pickle
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch as th
from safetensors import safe_open
from stable_baselines3.common.buffers import DictRolloutBuffer, ReplayBuffer

import replaybank
from replaybank.disk import snapshot
from tests.buffers import saved_others
from tests.buffers.saved import BUILDERS, VERSIONS, contents
from tests.play import Play, assert_same, assert_same_samples

DATA = Path(__file__).parents[1] / "data"


def relative(weights):
    """What a batch's weights show of the priorities, in whatever order and scale they come."""
    return np.sort(weights.ravel()) / weights.max()


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in VERSIONS for name in VERSIONS[v]])
def test_files_of_every_version_open_whole(version, name):
    folder = DATA / f"version{version}"
    expected = dict(np.load(folder / f"{name}.npz"))
    if "timeouts" in expected:
        expected["timeouts"] += np.float32(0)  # versions 1 and 2 marked a gap with -0.0
    if (version, name) == (2, "resets"):  # version 2 noticed them only with n_steps above 1
        expected["gaps"][[8, 13 % 12]] = True
    weights = expected.pop("weights", None)
    loaded = replaybank.load(folder / f"{name}.snapshot", "cpu")
    for buffer in (loaded, pickle.loads((folder / f"{name}.pkl").read_bytes())):
        found = contents(buffer)
        if weights is not None:
            np.testing.assert_allclose(relative(found.pop("weights")), relative(weights), 1e-6)
        assert_same(found, expected)


def test_a_rollout_pickle_of_version_2_opens_whole():
    ours = pickle.loads((DATA / "version2" / "rollout.pkl").read_bytes())
    theirs = saved_others.rollout(DictRolloutBuffer)
    for name in ("observations", "actions", "rewards"):
        assert_same(getattr(ours, name), getattr(theirs, name))


def test_the_files_of_version_2_hold_what_it_added():
    rice, palette = (snapshot.read(DATA / "version2" / f"{name}.snapshot") for name in ("rice", "palette"))
    segment = rice["observations"][0]["segments"][0]
    assert segment["codec"] == "rice"
    assert len(segment["data"]) > 10 * segment["counts"].sum()  # so not every frame is a key
    assert 8 in {segment["data"][0] for segment in palette["observations"][0]["segments"]}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("matches", "codec", "matches"),
        ("raw", "codec", "raw"),
        ("scaled", "scale", 0),
        ("wide-ids", "tile_bits", 20),
    ],
)
def test_the_files_of_version_4_hold_what_it_added(name, key, value):
    state = snapshot.read(DATA / "version4" / f"{name}.snapshot")
    assert state["bank"]["observations"][0]["segments"][-1][key] == value


def test_a_loaded_buffer_of_version_1_goes_on_in_the_new_codec():
    ours, play = replaybank.load(DATA / "version1" / "tiles.snapshot", "cpu"), Play(n_envs=2, kind="shaded")
    theirs = play.build(ReplayBuffer, 24)
    theirs.pos = ours.pos
    play.fill(300, ours, theirs)
    assert "rice" in {segment.tracks[0].log.NAME for segment in ours.bank._ring.stores[0].segments}
    assert_same_samples(ours, theirs)


def test_a_snapshot_is_a_safetensors_file_with_the_usual_permissions(tmp_path):
    path = tmp_path / "new folder" / "é.snapshot"
    BUILDERS["tiles"]().save(str(path))
    with safe_open(path, "np") as container:
        assert container.metadata().keys() == {"replaybank", "sha256"}
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode
    assert list(path.parent.iterdir()) == [path]


def test_safetensors_reads_arrays_of_every_type_from_a_snapshot(tmp_path):
    arrays = [np.arange(3).astype(code) for code in "?bBhHiIqQefd"] + [np.zeros((0, 2)), np.array(7)]
    snapshot.write(tmp_path / "all", {"arrays": arrays})
    with safe_open(tmp_path / "all", "np") as container:
        for number, array in enumerate(arrays):
            np.testing.assert_array_equal(container.get_tensor(str(number)), array, strict=True)
    mapped, _ = snapshot.parse(np.fromfile(tmp_path / "all", np.uint8))
    assert all(array.flags.aligned for array in mapped["arrays"])


def test_a_newer_version_says_so(tmp_path):
    buffer = BUILDERS["tiles"]()
    snapshot.write(tmp_path / "newer", {"version": 99})
    with pytest.raises(ValueError, match="version 99 by a newer replaybank"):
        replaybank.load(tmp_path / "newer")
    with pytest.raises(ValueError, match="version 99 by a newer replaybank"):
        buffer.__setstate__(buffer.__getstate__() | {"version": 99})


@pytest.mark.skipif(th.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_buffer_saved_with_a_gpu_loads_without_one(tmp_path):
    buffer = BUILDERS["tiles"]()
    buffer.device = th.device("cuda:1")
    buffer.save(tmp_path / "saved")
    copies = pickle.loads(pickle.dumps(buffer)), replaybank.load(tmp_path / "saved")
    buffer.device = th.device("cpu")
    for copy in copies:
        assert_same_samples(copy, buffer)


class Labelled(replaybank.CompressedReplayBuffer):
    def __init__(self, play, label):
        self.before = label
        super().__init__(5, play.space, play.action_space, "cpu")
        self.after = [label]


def test_a_pickle_keeps_what_a_subclass_adds():
    play = Play()
    buffer = Labelled(play, "mine")
    play.fill(7, buffer)
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(buffer))))
    assert (type(copy), copy.before, copy.after) == (Labelled, "mine", ["mine"])
    assert_same_samples(copy, buffer)


def test_saving_and_loading_make_no_second_copy(tmp_path):
    play = Play((1, 200, 200), depth=1, kind="noise")
    buffer = play.build(replaybank.CompressedReplayBuffer, 1500)
    play.fill(1500, buffer)
    tracemalloc.start()
    buffer.save(tmp_path / "saved")
    with (tmp_path / "pickled").open("wb") as file:
        pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)  # as SB3 does
    saving = tracemalloc.get_traced_memory()[1]
    loaded = replaybank.load(tmp_path / "saved", "cpu")
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.15 * buffer.nbytes
    assert loading < 1.15 * buffer.nbytes
    assert_same_samples(loaded, buffer)


def test_a_full_disk_leaves_the_last_good_file(tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "saved"
    BUILDERS["dummy"]().save(path)
    buffer, limits = BUILDERS["lean"](), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError, match="left it as it was"):
            buffer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(replaybank.load(path)) == 1
    assert list(tmp_path.iterdir()) == [path]


WRITER = """
import itertools, sys, numpy as np
from replaybank.disk import snapshot
for number in itertools.count():
    snapshot.write(sys.argv[1], {"number": number, "data": np.full(2_000_000, number)})
    print(flush=True)
"""


@pytest.mark.parametrize("delay", [0.01, 0.03, 0.07])
def test_a_kill_leaves_a_whole_file(tmp_path, delay):
    command = [sys.executable, "-c", WRITER, os.fspath(tmp_path / "saved")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        time.sleep(delay)
        writer.kill()
    state = snapshot.read(tmp_path / "saved")
    assert (state["data"] == state["number"]).all()
