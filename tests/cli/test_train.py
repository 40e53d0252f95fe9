"""`replaybank train`, in this process."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.cli.commands import (
    COUNTER,
    GOALS,
    KEYPAD,
    PICTURE,
    THUMBNAIL,
    command,
    progress,
    record,
    saved_buffer,
)


def test_dqn_on_atari(tmp_path, capsys):
    assert command("train", "BreakoutNoFrameskip-v4", "--steps", 40, "--eval-episodes", 1, "--seed", 1) == 0
    out, err = capsys.readouterr()
    folder = tmp_path / "runs/BreakoutNoFrameskip-v4-dqn-1"
    assert "over 1 full episode" in out and "2.3 MB for the same" in out and "56.5 GB" in out
    assert err == ""
    assert len(record(folder, "result.json")["scores"]) == 1
    assert (saved_buffer(folder).size(), saved_buffer(folder).buffer_size) == (40, 1_000_000)
    assert DQN.load(folder / "model.zip")._n_updates == 9  # after a warm-up of 4 steps


@pytest.mark.parametrize(
    ("env_id", "options", "name"),
    [
        ("Pendulum-v1", "--n-steps 2 --n-envs 2", "SAC"),
        ("Pendulum-v1", "--prioritized", "PrioritizedSAC"),
        ("Blackjack-v1", "--algo qrdqn --n-steps 3", "QRDQN"),
        (PICTURE, "--algo qrdqn --prioritized", "PrioritizedQRDQN"),
        (GOALS, "--prioritized --n-steps 3", "PrioritizedDQN"),
        (GOALS, "--algo ppo", "PPO"),
        (KEYPAD, "", "PPO"),
        (THUMBNAIL, "", "DQN"),
    ],
)
def test_algorithms_and_spaces(tmp_path, capsys, env_id, options, name):
    assert (
        command("train", env_id, "--steps", 32, "--eval-episodes", 1, "--out", tmp_path, *options.split())
        == 0
    )
    out, err = capsys.readouterr()
    assert out.startswith(f"Training {name} on") and "warning" not in err
    last = progress(tmp_path)[-1]
    assert last["time/total_timesteps"] == "32" and int(last["train/n_updates"]) > 0
    assert float(last["buffer/sample_ms"]) > 0 and int(last["buffer/nbytes"]) > 0
    if name != "PPO":
        buffer, settings = saved_buffer(tmp_path), record(tmp_path)["settings"]
        assert (buffer.n_steps, buffer.prioritized) == (settings["n_steps"], "Prioritized" in name)
        assert buffer.size() * buffer.n_envs == int(last["buffer/transitions"]) == 32


def test_a_run_ends_with_the_weights_of_a_plain_sb3_script(tmp_path, capsys):
    options = "--steps 256 --seed 3 --checkpoint-every 50 --n-envs 2 --device cpu"
    assert command("train", "CartPole-v1", *options.split(), "--out", tmp_path) == 0
    assert "13.3 kB for the same" in capsys.readouterr().out
    plain = DQN(
        env=make_vec_env("CartPole-v1", 2), seed=3, device="cpu", **record(tmp_path)["hyperparameters"]
    )
    ours, theirs = DQN.load(tmp_path / "model.zip", device="cpu").policy, plain.learn(256).policy
    assert plain._n_updates > 0
    assert all(map(th.equal, ours.parameters(), theirs.parameters()))

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("buffer/transitions")[-1].value == 256
    assert events.Scalars("buffer/sample_ms")[-1].value > 0
    assert float(progress(tmp_path)[-1]["rollout/ep_rew_mean"]) == np.mean(
        [g["r"] for g in plain.ep_info_buffer]
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give an ENV_ID"),
        ("PongNoFramskip-v4", "Did you mean 'PongNoFrameskip-v4'"),
        ("no_such_module:Game-v0", "no_such_module"),
        ("CartPole-v1 --steps 0", "--steps must be from 1"),
        ("CartPole-v1 --steps many", "invalid int"),
        ("CartPole-v1 --seed -1", "--seed must be"),
        ("CartPole-v1 --algo a2c", "invalid choice"),
        ("CartPole-v1 --algo ppo --n-steps 3 --prioritized", "cannot take --n-steps or --prioritized"),
        ("CartPole-v1 --algo ppo --buffer-size 9", "no replay buffer"),
        ("CartPole-v1 --buffer-size 3 --n-envs 4", "at least 4"),
        ("CartPole-v1 --backend ale", "only Atari"),
        ("CartPole-v1 --device cuda:99", "not available"),
        ("CartPole-v1 --device abacus", "not available"),
        ("Pendulum-v1 --algo dqn", "Use --algo sac or ppo"),
        ("PongNoFrameskip-v4 --algo sac", "Use --algo dqn or"),
        ("Breakout-v4 --backend ale", "random number of frames"),
        ("CartPole-v1 --out a --resume b", "not allowed with"),
        ("--resume .", "not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, capsys, words, message):
    assert command("train", *words.split()) in (1, 2)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and message in err
    assert not list(tmp_path.iterdir())


def test_a_new_run_never_overwrites(tmp_path, capsys):
    words = "train", COUNTER, "--steps", 2, "--algo", "ppo"
    assert command(*words) == command(*words) == 0
    first, _ = sorted((tmp_path / "runs").iterdir())
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    assert command(*words, "--out", first) == command(*words, "--out", "runs") == 1
    assert command(*words, "--out", first / "model.zip") == 1
    assert "already holds a run" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}


def test_resume_can_lengthen_a_run_but_not_change_it(tmp_path, capsys):
    assert command("train", COUNTER, "--steps", 30, "--out", tmp_path) == 0
    for words, message in [
        ("--algo sac", "began with --algo dqn"),
        ("--prioritized", "without"),
        ("--steps 9", "30"),
    ]:
        assert command("train", "--resume", tmp_path, *words.split()) == 1
        assert message in capsys.readouterr().err
    assert command("train", "--resume", tmp_path) == 0
    assert command("train", COUNTER, "--resume", tmp_path, "--steps", 60) == 0
    assert record(tmp_path, "result.json") == {
        "version": 2,
        "steps": 60,
        "scores": [5.0] * 5,
        "cut": [False] * 5,
    }
    assert record(tmp_path)["hyperparameters"]["exploration_fraction"] == 0.08
    assert [row["time/total_timesteps"] for row in progress(tmp_path)] == ["30", "60"]
    assert saved_buffer(tmp_path).gaps.nonzero()[0].tolist() == []  # step 30 ended an episode


def test_a_run_folder_of_version_1_opens_for_ever(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).with_name("run-v1"), tmp_path / "old")
    assert command("inspect", folder, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["transitions"], summary["run"]["steps"]) == (40, 40)
    rows, played = progress(folder), np.array(saved_buffer(folder).observations[:40])
    assert command("train", "--resume", folder, "--steps", 60) == 0
    assert progress(folder)[: len(rows)] == rows
    assert np.array_equal(saved_buffer(folder).observations[:40], played)
    assert DQN.load(folder / "model.zip")._n_updates == 14


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "damaged"),
        ('{"version": 4}', "Upgrade"),
        ('{"version": 1, "settings": {}, "hyperparameters": {}}', "it lacks algo"),
        ('{"version": 1, "settings": {"steps": "9"}, "hyperparameters": {}}', "damaged"),
    ],
)
def test_a_bad_run_record(tmp_path, capsys, text, message):
    (tmp_path / "run.json").write_text(text)
    assert command("train", "--resume", tmp_path) == command("inspect", tmp_path) == 1
    assert capsys.readouterr().err.count(message) == 2


def test_help_names_the_defaults_that_depend_on_the_environment(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert command("train", "--help") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "the first that fits of dqn, sac and ppo" in text
    assert "ale, or sb3 with --wrapper or a random frame skip" in text


def test_help_imports_nothing_heavy():
    words = sys.executable, "-X", "importtime", "-m", "replaybank", "train", "--help"
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "--checkpoint-every" in done.stdout
    assert "replaybank.cli" in done.stderr and "numpy" not in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_a_storage_device_decodes_the_batches_and_changes_no_result(tmp_path, capsys, algo, cuda, launches):
    words = "train", PICTURE, "--algo", algo, "--steps", 64, "--seed", 1, "--eval-episodes", 0
    words += "--device", "cpu"
    assert command(*words, "--out", "absent", "--storage-device", "cuda:99") == 1
    assert "cuda:99" in capsys.readouterr().err and not (tmp_path / "absent").exists()
    weights, sizes = [], []
    for place in ("host", cuda):
        assert command(*words, "--out", place, "--storage-device", place) == 0
        weights.append(load_from_zip_file(tmp_path / place / "model.zip", device="cpu")[1]["policy"].values())
        sizes.append(int(progress(tmp_path / place)[-1]["buffer/nbytes"]))
    assert sizes[1] > sizes[0] and "decode" in launches
    assert all(map(th.equal, *weights))
