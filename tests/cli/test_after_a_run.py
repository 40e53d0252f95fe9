"""`--eval-every`, and the commands that take a run: `eval`, `play` and `compare`."""

import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch as th
from PIL import Image, ImageSequence
from scipy import stats
from stable_baselines3 import DQN
from stable_baselines3.common.save_util import load_from_zip_file

import replaybank
from replaybank.runs import logs
from replaybank.runs.folder import RunFolder
from replaybank.runs.policies import scoring
from replaybank.runs.policies.scoring import confidence_interval
from replaybank.runs.reports import comparison, curves
from tests.cli.commands import COUNTER, DOT, command, figures, progress, record, refusal

SMALL = "--set", "policy_kwargs.net_arch=[8]", "--set", "train_freq=8", "--set", "batch_size=4"
REWARDS = []


def train(*words, out="run"):
    assert command("train", *words, *SMALL, "--out", out) == 0


def evaluations(folder):
    return dict(logs.read_curves(Path(folder) / "evaluations.csv", logs.EVAL_SCORE)[0])


def mp4_frames(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    meta = next(reader)
    return meta["fps"], [np.frombuffer(each, np.uint8).reshape(*meta["size"][::-1], 3) for each in reader]


class Scripted(gym.RewardWrapper):
    """Each evaluation, whose seed follows the run's 0, takes the next of `REWARDS` as its reward."""

    value = 0

    def reset(self, *, seed=None, options=None):
        self.value = REWARDS.pop(0) if seed == 1 else self.value
        return super().reset(seed=seed)

    def reward(self, reward):
        return self.value


def test_eval_every_keeps_the_best_model_across_a_resume(capsys):
    REWARDS[:] = 1, 3, 2, 1, 2
    words = "--wrapper", f"{__name__}:Scripted", "--seed", 0, "--eval-episodes", 1, "--eval-every", 16
    train(COUNTER, *words, "--steps", 48)
    assert figures(capsys, "train", "--resume", "run", "--steps", 80)["best"] == {"score": 15, "steps": 32}
    assert evaluations("run") == {16: 5, 32: 15, 48: 10, 64: 5, 80: 10}
    assert (DQN.load("run/best_model.zip")._n_updates, DQN.load("run/model.zip")._n_updates) == (4, 10)
    assert [figures(capsys, "eval", "run", *best)["steps"] for best in (["--best"], [])] == [32, 80]


@pytest.mark.parametrize("words", ["Pendulum-v1 --env-arg max_episode_steps=5", "ALE/Pong-v5 --resize 36"])
def test_eval_every_changes_no_weight(words):
    if "Pong" in words:  # An Atari agent draws random actions while it is scored.
        words += " --backend sb3 --env-arg max_num_frames_per_episode=120"
    for out, more in (("plain", ()), ("scored", ("--eval-every", 8))):
        train(*words.split(), "--steps", 32, "--seed", 0, "--eval-episodes", 1, *more, out=out)
    plain, scored = (
        load_from_zip_file(f"{out}/model.zip")[1]["policy"].values() for out in ("plain", "scored")
    )
    assert len(evaluations("scored")) == 4 and all(map(th.equal, plain, scored))


class StopsWhenScored(gym.Wrapper):
    """Sends SIGTERM at the first step of an evaluation, whose seed follows the run's 0."""

    scored = False

    def reset(self, *, seed=None, options=None):
        self.scored = self.scored or seed == 1
        return super().reset(seed=seed)

    def step(self, action):
        if self.scored:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)


def test_a_signal_cuts_an_evaluation_short_and_the_unfinished_run_can_be_used(capsys):
    words = "--wrapper", f"{__name__}:StopsWhenScored", "--seed", 0, "--eval-every", 16, "--eval-episodes", 1
    assert command("train", DOT, *words, *SMALL, "--steps", 99, "--out", "run") == 128 + signal.SIGTERM
    assert (RunFolder(Path("run")).saved_steps(), evaluations("run")) == (16, {})
    assert figures(capsys, "eval", "run")["steps"] == figures(capsys, "play", "run")["steps"] == 16
    (row,) = figures(capsys, "compare", "run")["runs"]
    assert (row["steps"], row["finished"], row["score_from"], row["episodes"]) == (16, False, "training", 2)
    assert command("compare", "run") == 0 and "16 of 99" in capsys.readouterr().out
    assert "--eval-every" in refusal(capsys, "eval", "run", "--best")
    shutil.rmtree("run/checkpoints")
    assert "no checkpoint yet" in refusal(capsys, "eval", "run")
    assert figures(capsys, "compare", "run")["runs"][0]["score"] is None


@pytest.mark.parametrize("count", [2, 3, 10, 1000])
def test_the_interval_is_students(count):
    scores = np.random.default_rng(0).normal(5, 2, count)
    wanted = stats.t.interval(0.95, count - 1, scores.mean(), stats.sem(scores))
    assert confidence_interval(list(scores)) == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_every_command_takes_a_run_folder_of_every_version(capsys, version):
    shutil.copytree(Path(__file__).with_name(f"run-v{version}"), "old")
    assert record("old")["version"] == version
    scored = figures(capsys, "eval", "old", "--episodes", 4)
    low, high = scored["confidence_interval"]
    assert len(scored["scores"]) == 4 and low <= scored["mean"] == np.mean(scored["scores"]) <= high
    assert figures(capsys, "eval", "old", "--episodes", 4) == scored
    assert command("eval", "old", "--episodes", 1) == 0 and "needs two" in capsys.readouterr().out

    (score,) = figures(capsys, "play", "old")["scores"]
    assert len(mp4_frames("old/play.mp4")[1]) == score + 1  # CartPole gives 1 for each step.
    (row,) = figures(capsys, "compare", "old", "--plot", "curves.svg")["runs"]
    assert (row["score"], row["steps"]) == (np.mean(record("old", "result.json")["scores"]), 40)
    assert figures(capsys, "collect", "--model", "old", "--steps", 5, "--out", "play")["transitions"] == 5
    assert figures(capsys, "train", "--resume", "old", "--steps", 48)["steps"] == 48
    (snapshot,) = Path().glob("old/checkpoints/*/buffer.safetensors")
    assert replaybank.load(snapshot).observation_space == replaybank.load("play").observation_space


def test_a_run_of_version_3_that_was_published_without_its_checkpoints(capsys, monkeypatch):
    shutil.copytree(Path(__file__).with_name("run-v3"), "old")
    assert (record("old")["version"], record("old", "result.json")["version"]) == (3, 2)
    (row,) = figures(capsys, "compare", "old")["runs"]
    assert (row["steps"], row["score"], row["cut_episodes"], row["best_cut_episodes"]) == (40, -27_000, 1, 1)
    for words in [("eval", "old"), ("eval", "old", "--best"), ("play", "old")]:
        assert figures(capsys, *words, "--episodes", 1, "--max-game-steps", 3)["scores"] == [-3]

    model = Path("old/model.zip").read_bytes()
    assert "no checkpoint" in refusal(capsys, "train", "--resume", "old")
    assert Path("old/model.zip").read_bytes() == model
    Path("old/model.zip").unlink()
    monkeypatch.setattr(scoring, "MAX_GAME_STEPS", 3)
    assert figures(capsys, "train", "--resume", "old")["steps"] == 40
    assert record("old")["settings"]["buffer_directory"] == str(Path("old/buffer").resolve())


def test_a_score_with_no_record_of_cuts_is_not_shown_as_whole(capsys):
    old = Path(__file__).with_name("run-v2")
    (row,) = figures(capsys, "compare", old)["runs"]
    assert row["cut_episodes"] is row["best_cut_episodes"] is None
    assert figures(capsys, "inspect", old)["run"]["cut"] is None
    assert command("compare", old) == 0 and capsys.readouterr().out.splitlines()[1].count("(cut?)") == 2
    assert command("inspect", old) == 0 and "perhaps with some cut" in capsys.readouterr().out


def test_play_shows_every_step_in_colour_whatever_the_agent_sees(capsys):
    train(DOT, "--pixels", "--grayscale", "--resize", 8, "--action-repeat", 2, "--steps", 8)
    for name in ("new/a.mp4", "b.gif"):
        assert command("play", "run", "--episodes", 2, "--out", name) == 0
    fps, mp4 = mp4_frames("new/a.mp4")
    with Image.open("b.gif") as picture:
        gif = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(picture)]
    assert (fps, mp4[0].shape, gif[0].shape) == (10, (46, 52, 3), (45, 51, 3))
    for frames in (mp4, gif):
        assert [int(frame[20, 3::6, 0].argmax()) for frame in frames] == [*range(7)] * 2
        assert np.allclose(frames[0][20, 30], (0, 0, 200), atol=8)


def test_play_on_atari_shows_the_games_own_screen():
    words = "--env-arg", "max_num_frames_per_episode=100", "--resize", 36, "--eval-episodes", 0
    train("PongNoFrameskip-v4", *words, "--steps", 8)
    assert command("play", "run") == 0
    fps, frames = mp4_frames("run/play.mp4")
    assert (fps, len(frames), frames[0].shape) == (60, 101, (210, 160, 3))


def test_mistakes_after_a_run(capsys):
    train(COUNTER, "--steps", 8)
    for words, message in [
        ("play run", "cannot render"),
        ("play run --out run/model.zip", ".mp4 or .gif"),
        ("play run --fps nan", "--fps must be"),
        ("eval run --episodes 0", "--episodes must be from 1"),
        ("eval absent", "not a run folder"),
        ("compare run absent", "not a run folder"),
        ("compare run --plot run/run.json", ".png"),
        ("collect --steps 5 --out play", "Give an ENV_ID"),
    ]:
        assert message in refusal(capsys, *words.split())
    assert os.listdir() == ["run"] and not list(Path("run").glob("*play*"))


def test_compare_shows_what_differs_and_draws_seeds_as_one_band(capsys):
    names = ["a", "b", "$\\c$", "d\x1b[2J\n"]
    for index, name in enumerate(names):
        words = "--seed", index % 2, "--set", f"gamma={0.5 + index // 2 / 4}"
        train(COUNTER, "--steps", 16, "--eval-every", 8, *words, out=name)
    compared = figures(capsys, "compare", *names, "./a")
    assert compared["differing"] == ["seed", "gamma"]
    for name, row in zip(names, compared["runs"], strict=True):
        last = progress(Path(name))[-1]
        assert (row["path"], row["score"], row["best_score"]) == (name, 5, 5)
        assert (row["steps_per_second"], row["buffer_nbytes"]) == (
            int(last["time/fps"]),
            int(last["buffer/nbytes"]),
        )

    assert command("compare", *names, "--plot", "curves.png") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[4].startswith("d\\x1b[2J\\n ") and lines[4].endswith("seed=1 gamma=0.75")
    with Image.open("curves.png") as picture:
        assert picture.width > 600
    groups = comparison.groups([comparison.summarize(Path(name)) for name in names])
    assert [(apart, len(runs)) for apart, runs in groups] == [({"gamma": 0.5}, 2), ({"gamma": 0.75}, 2)]

    labels = ["_hidden", "$\\broken$"]  # Matplotlib would drop the first and fail on the second.
    figure = curves.draw(
        "$\\broken$", [(label, runs) for label, (_, runs) in zip(labels, groups, strict=True)]
    )
    figure.savefig("labels.png")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == labels
    assert [(len(axes.lines), len(axes.collections)) for axes in figure.axes] == [(2, 2), (2, 2)]


def test_a_short_run_is_scored_on_the_whole_of_a_long_game(capsys):
    train(COUNTER, "--env-arg", "length=3100", "--steps", 8, "--eval-episodes", 0)
    scored = figures(capsys, "eval", "run", "--episodes", 1)
    assert (scored["scores"], scored["cut"]) == ([3100], [False])


def test_a_cut_score_is_marked_wherever_it_is_shown(capsys, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_GAME_STEPS", 4)  # of the game's 6
    words = DOT, *SMALL, "--steps", 16, "--eval-every", 8, "--eval-episodes", 2
    assert command("train", *words, "--out", "run") == 0
    assert capsys.readouterr().out.count("with 2 cut at the step limit") == 2  # the last score and the best
    trained = figures(capsys, "train", "--resume", "run")
    assert (trained["cut"], trained["best_cut_episodes"]) == ([True, True], 2)
    assert logs.read_curves(Path("run/evaluations.csv"), logs.EVAL_CUT) == [[(8, 2), (16, 2)]]
    assert figures(capsys, "inspect", "run")["run"]["cut"] == [True, True]
    for name in ("eval", "play"):
        assert figures(capsys, name, "run", "--episodes", 1)["cut"] == [True]
        assert figures(capsys, name, "run", "--episodes", 1, "--max-game-steps", 6)["cut"] == [False]
    for name in ("eval", "play", "inspect"):
        assert command(name, "run") == 0 and "cut at the step limit" in capsys.readouterr().out

    (row,) = figures(capsys, "compare", "run")["runs"]
    assert (row["cut_episodes"], row["best_cut_episodes"]) == (2, 2)
    assert command("compare", "run") == 0 and capsys.readouterr().out.splitlines()[1].count("(cut)") == 2
    (crosses,) = curves.draw("", [("", [comparison.summarize(Path("run"))])]).axes[-1].collections
    assert crosses.get_offsets()[:, 0].tolist() == [8, 16]


def test_a_band_covers_the_curves_that_reach_each_step():
    found = curves.band([[(0, 0), (20, 4)], [(10, 6), (30, 6)]])
    assert np.transpose(found).tolist() == [[0, 0, 0, 0], [10, 2, 4, 6], [20, 4, 5, 6], [30, 6, 6, 6]]


def test_json_is_all_that_stdout_gets(capsys):
    assert command("train", COUNTER, "--steps", 8, "--set", "verbose=1", "--out", "run", "--json") == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["scores"] == [5] * 5 and "Using cpu device" in err
