"""`collect` with a model that a script trained under `VecNormalize`."""

import shutil

import numpy as np
import pytest
from sb3_contrib import ARS
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from replaybank import Bank
from tests.cli.commands import command, refusal

PPO_OPTIONS = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
COLLECT = "collect", "Pendulum-v1", "--model", "model.zip", "--deterministic", "--steps", 9, "--out", "play"


@pytest.mark.parametrize("norm_obs", [True, False])
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, PPO_OPTIONS), (SAC, {"buffer_size": 32}), (ARS, {"n_delta": 2, "zero_policy": False})],
)
def test_the_model_sees_what_it_was_trained_on(capsys, algorithm, options, norm_obs):
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0), norm_obs=norm_obs)
    model = algorithm("MlpPolicy", env, seed=0, **options).learn(32)
    model.save("model.zip")
    env.save("statistics.pkl")
    if algorithm is not SAC:
        assert "--vec-normalize" in refusal(capsys, *COLLECT)
    assert command(*COLLECT, "--vec-normalize", "statistics.pkl") == 0
    bank = Bank.load("play")
    steps = bank.get(bank.ids)
    wanted, _ = model.predict(env.normalize_obs(steps.obs), deterministic=True)
    np.testing.assert_allclose(steps.action, wanted, atol=1e-6)


def test_statistics_that_are_not_the_models_are_refused(capsys):
    PPO("MlpPolicy", "Pendulum-v1", **PPO_OPTIONS).learn(32).save("model.zip")
    VecNormalize(make_vec_env("CartPole-v1")).save("other.pkl")
    assert "but the model observes" in refusal(capsys, *COLLECT, "--vec-normalize", "other.pkl")
    assert "not a file that VecNormalize saved" in refusal(capsys, *COLLECT, "--vec-normalize", "model.zip")
    at_random = "collect", "Pendulum-v1", "--steps", 9, "--out", "play", "--vec-normalize", "other.pkl"
    assert "is for a --model" in refusal(capsys, *at_random)
    assert command(*COLLECT) == 0


@pytest.mark.parametrize("normalize", ["true", "{norm_obs: false}"])
def test_a_model_that_was_copied_out_of_a_run_needs_no_file(normalize):
    words = "--algo", "ppo", "--n-envs", 1, "--steps", 8, "--set", "n_steps=8", "--set", "batch_size=8"
    words += "--set", f"normalize={normalize}", "--eval-episodes", 0, "--out", "run"
    assert command("train", "Pendulum-v1", *words) == 0
    shutil.copy("run/model.zip", "model.zip")
    assert command(*COLLECT) == 0
