import json
import runpy
import sys
import zipfile
from pathlib import Path

from stable_baselines3 import DQN
from stable_baselines3.common.save_util import load_from_pkl

from replaybank import CompressedReplayBuffer

EXAMPLES = Path(__file__).parents[2] / "examples"
GAME = "PongNoFrameskip-v4"


def test_prioritized_dqn(capsys):
    runpy.run_path(str(EXAMPLES / "prioritized_dqn.py"))["main"](["--steps", "24"])
    assert "24 transitions; beta has reached 1\n" in capsys.readouterr().out


def zoo(monkeypatch, command, algo, *arguments):
    from rl_zoo3.enjoy import enjoy
    from rl_zoo3.train import train

    monkeypatch.setattr(sys, "argv", [command, "--algo", algo, "--env", GAME, "--device", "cpu", *arguments])
    {"train": train, "enjoy": enjoy}[command]()


def test_rl_zoo_trains_and_enjoys(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    short = ["-n", "24", "--eval-freq", "-1", "--save-replay-buffer", "--hyperparams", "learning_starts:16"]
    zoo(monkeypatch, "train", "dqn", "--conf-file", str(EXAMPLES / "rl_zoo/dqn.yml"), *short)
    buffer = load_from_pkl(tmp_path / f"logs/dqn/{GAME}_1/replay_buffer.pkl")
    assert (type(buffer), buffer.size(), buffer.buffer_size) == (CompressedReplayBuffer, 24, 1_000_000)

    players, predict = [], DQN.predict
    monkeypatch.setattr(DQN, "predict", lambda self, *a, **k: players.append(self) or predict(self, *a, **k))
    zoo(monkeypatch, "enjoy", "dqn", "--folder", "logs", "--no-render", "-n", "5")
    assert [(type(model.replay_buffer), model._n_updates) for model in players] == [
        (CompressedReplayBuffer, 2)
    ] * 5


def test_rl_zoo_takes_a_rollout_buffer_on_the_command_line(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    ours = "rollout_buffer_class:__import__('replaybank').CompressedRolloutBuffer"
    short = ["n_envs:1", "n_steps:8", "batch_size:8", "n_epochs:1"]
    zoo(monkeypatch, "train", "ppo", "-n", "8", "--eval-freq", "-1", "--hyperparams", ours, *short)
    with zipfile.ZipFile(tmp_path / f"logs/ppo/{GAME}_1/{GAME}.zip") as model:
        saved = json.loads(model.read("data"))
    assert saved["rollout_buffer_class"]["__module__"] == "replaybank.buffers.rollout"
    zoo(monkeypatch, "enjoy", "ppo", "--folder", "logs", "--no-render", "-n", "2")
