"""`replaybank train` in another process, under real signals."""

import json
import os
import random
import signal
import time

import numpy as np
import pytest

import replaybank
from replaybank.runs.checkpoints import store
from replaybank.runs.folder import RunFolder
from tests.cli.commands import PICTURE, command, launch, progress, wait_for

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*words):
        started.append(launch(tmp_path / "stderr", "train", *words))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def whole_checkpoint(run):
    """The newest checkpoint's counters and buffer, which must agree."""
    newest = store.newest(run.checkpoints)
    counters, buffer = store.read_manifest(newest)["counters"], replaybank.load(newest / store.SNAPSHOT)
    assert counters["num_timesteps"] == buffer.size() * buffer.n_envs == counters["_n_calls"] * buffer.n_envs
    return counters, buffer


@pytest.mark.parametrize(("on_disk", "kills"), [(False, 4), (True, 3)])
def test_kill_9_at_any_moment(tmp_path, start, on_disk, kills):
    run, delays = RunFolder(tmp_path / "run"), random.Random(0)
    words = PICTURE, "--steps", 400, "--checkpoint-every", 4, "--out", run.path
    words += ("--buffer-directory", tmp_path / "buffer") if on_disk else ()

    process = start(*words)
    wait_for(run.holds_run, process)  # The first kill comes before any checkpoint.
    for lap in range(kills):
        process.kill()
        process.join()
        if saved := run.saved_steps():
            counters, _ = whole_checkpoint(run)
            assert counters["_n_updates"] == max(saved - 40, 0) // 4
            assert counters["exploration_rate"] == pytest.approx(max(1 - 0.99 * saved / 40, 0.01))
        process = start("--resume", run.path)
        wait_for(lambda saved=saved: run.saved_steps() > saved + 4, process)
        if lap % 2:
            wait_for(lambda: any(run.checkpoints.glob(".step-*/model.zip")), process)
        else:
            time.sleep(delays.random() / 10)
    process.kill()
    process.join()

    assert command("train", "--resume", run.path, "--checkpoint-every", 1000) == 0
    counters, buffer = whole_checkpoint(run)
    assert (counters["num_timesteps"], counters["_n_updates"]) == (400, 90)
    # Each frame holds its step number: every step leads to the next, unless an episode or a process ended.
    now, following = (side[:400][:, 0, 0, 0, 2] for side in (buffer.observations, buffer.next_observations))
    breaks = (buffer.dones[:399, 0] != 0) | buffer.gaps[:399, 0]
    assert np.array_equal(following, now + 1)
    assert np.array_equal(now[1:], np.where(breaks, 0, following[:-1]))
    assert [int(row["time/total_timesteps"]) for row in progress(run.path)] == list(range(20, 401, 20))
    assert not list(run.path.rglob("*.partial")) and len(list(run.checkpoints.glob("step-*"))) == 1


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (signal.SIGTERM, [PICTURE]),
        # The signal reaches the games' own processes too.
        (signal.SIGINT, ["PongNoFrameskip-v4", "--backend", "sb3", "--n-envs", 2]),
    ],
)
def test_a_signal_to_the_group_saves_a_checkpoint(tmp_path, start, capsys, number, words):
    run = RunFolder(tmp_path / "run")
    process = start(*words, "--steps", 4000, "--out", run.path)  # It ends before a checkpoint is due.
    wait_for(lambda: run.progress.exists() and progress(run.path), process)

    assert command("train", "--resume", run.path) == 1
    assert "Another process is training" in capsys.readouterr().err
    assert command("inspect", run.path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["run"]["steps"] == 0

    os.killpg(process.pid, number)
    process.join(60)
    assert process.exitcode == 128 + number
    steps = whole_checkpoint(run)[0]["num_timesteps"]
    assert 200 <= steps < 4000
    assert (tmp_path / "stderr").read_text() == (
        f"Stopped, with {steps:,} steps saved. To go on: replaybank train --resume {run.path}\n"
    )
