"""The export of a run, and the environment that Minari recovers from it."""

import json
import sys
from pathlib import Path

import minari
import numpy as np
import pytest

from replaybank.adapters.minari import export_run
from tests.cli.commands import COUNTER, command

SHORT = "--n-envs", 1, "--seed", 3, "--eval-episodes", 0, "--buffer-size", 200, "--set", "learning_starts=999"


def trained(folder, *words, steps=40):
    assert command("train", *words, "--steps", steps, "--out", folder, *SHORT) == 0
    return folder


@pytest.mark.parametrize(
    ("words", "needs_replaybank"),
    [
        (["Pendulum-v1", "--algo", "sac", "--env-arg", "g=3.0", "--env-arg", "max_episode_steps=15"], False),
        (["Blackjack-v1"], True),
        (["CartPole-v1", "--pixels", "--resize", 36], True),
        (["CartPole-v1", "--wrapper", "gymnasium.wrappers:TimeAwareObservation", "--frame-stack", 2], True),
        (["BreakoutNoFrameskip-v4", "--backend", "sb3"], True),
        (["BreakoutNoFrameskip-v4", "--backend", "ale"], True),
    ],
    ids=["plain", "flattened", "pixels", "wrapped", "atari", "native atari"],
)
def test_the_recovered_environment_replays_the_dataset(tmp_path, words, needs_replaybank):
    export_run(trained(tmp_path, *words, steps=80), "ours-v0")
    dataset = minari.load_dataset("ours-v0")
    assert ("replaybank" in dataset.env_spec.entry_point) == needs_replaybank
    assert (dataset.total_steps, len(dataset) > 1) == (80, True)
    with dataset.recover_environment() as env:
        assert (env.observation_space, env.action_space) == (dataset.observation_space, dataset.action_space)
        for episode in dataset:
            played = [(env.reset(seed=None if episode.id else 3)[0],)]
            played += [env.step(action) for action in episode.actions]
            np.testing.assert_array_equal([step[0] for step in played], episode.observations)
            _, rewards, terminations, _, _ = zip(*played[1:], strict=True)
            np.testing.assert_equal(
                (np.float32(rewards), terminations), (episode.rewards, episode.terminations)
            )


def test_refusals(tmp_path, datasets):
    with pytest.raises(FileNotFoundError, match="not a run folder"):
        export_run(tmp_path, "ours-v0")
    assert command("train", COUNTER, "--algo", "ppo", "--steps", 16, "--out", tmp_path / "ppo") == 0
    with pytest.raises(ValueError, match="PPO keeps no replay buffer"):
        export_run(tmp_path / "ppo", "ours-v0")
    record = trained(tmp_path / "dqn", "CartPole-v1") / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text())).replace("CartPole-v1", "Acrobot-v1"))
    with pytest.raises(ValueError, match="not those of the run's buffer"):
        export_run(record.parent, "ours-v0")
    assert not list(datasets.iterdir())
    assert export_run(record.parent, "ours-v0", env=None).env_spec is None


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "run-v2-pieces"])
def test_a_run_folder_of_every_format(name):
    assert export_run(Path(__file__).parents[2] / "cli" / name, "ours-v0").total_steps == 40


def test_a_run_with_its_buffer_on_disk(tmp_path):
    run = trained(tmp_path / "run", "CartPole-v1", "--buffer-directory", tmp_path / "buffer", steps=24)
    assert export_run(run, "ours-v0").total_steps == 24


def test_the_spec_has_the_arguments_that_the_environment_got(tmp_path):
    run = trained(tmp_path, "FrozenLake-v1", "--env-arg", "is_slippery=off", steps=8)
    assert export_run(run, "ours-v0").env_spec.kwargs["is_slippery"] is False


def test_code_that_a_run_names_is_imported_only_on_trust(tmp_path, monkeypatch):
    record = trained(tmp_path / "run", "CartPole-v1", steps=8) / "run.json"
    record.write_text(record.read_text().replace("CartPole-v1", "exported_module:CartPole-v1"))
    (tmp_path / "exported_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="trust=True"):
        export_run(record.parent, "ours-v0")
    assert "exported_module" not in sys.modules
    assert export_run(record.parent, "ours-v0", trust=True).total_steps == 8
    del sys.modules["exported_module"]
