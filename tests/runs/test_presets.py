"""The settings of a new run."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import yaml
from gymnasium import spaces

from replaybank.runs.building import complete
from replaybank.runs.config.presets import hyperparameters
from replaybank.runs.config.settings import Settings

FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def atari(**options):
    settings = complete(Settings("PongNoFrameskip-v4", **options))
    return settings, hyperparameters(settings, FRAMES)


@pytest.mark.parametrize("algo", ["dqn", "qrdqn", "ppo"])
def test_atari_settings_are_the_zoos(algo):
    zoo = yaml.safe_load((Path(find_spec("rl_zoo3").origin).parent / f"hyperparams/{algo}.yml").read_text())[
        "atari"
    ]
    settings, chosen = atari(algo=algo)
    assert (settings.steps, settings.n_envs) == (zoo.pop("n_timesteps"), zoo.pop("n_envs", 1))
    assert (settings.backend, settings.buffer_size) == ("ale", None if algo == "ppo" else 1_000_000)
    for name in zoo.keys() - {"env_wrapper", "frame_stack", "buffer_size", "optimize_memory_usage"}:
        falling = str(zoo[name]).startswith("lin_")
        assert chosen[name] == ({"linear": float(zoo[name][4:])} if falling else zoo[name]), name


@pytest.mark.parametrize("n_envs", [1, 2, 3, 8])
def test_more_environments_keep_one_update_for_four_transitions(n_envs):
    _, chosen = atari(n_envs=n_envs)
    assert chosen["train_freq"] * n_envs == 4 * chosen["gradient_steps"]


def test_a_short_run_gets_a_short_warm_up():
    assert atari(steps=5000)[1]["learning_starts"] == 500


@pytest.mark.parametrize("steps", [1, 7, 100, 1001, 5000])
@pytest.mark.parametrize("n_envs", [1, 3, 8])
def test_ppo_minibatches_divide_any_rollout(steps, n_envs):
    _, chosen = atari(algo="ppo", steps=steps, n_envs=n_envs)
    assert chosen["batch_size"] > 1
    assert chosen["n_steps"] * n_envs % chosen["batch_size"] == 0


def test_defaults_follow_the_environment():
    assert complete(Settings("Pendulum-v1")).algo == "sac"
    assert complete(Settings("Breakout-v4")).backend == "sb3"  # Its frame skip is random.
