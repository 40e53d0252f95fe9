"""The hyperparameters of a new run, as JSON. Those for images are rl-zoo3's for Atari."""

from math import ceil, gcd
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from replaybank.envs.pixels import SMALLEST_CNN_INPUT
from replaybank.runs.config import values
from replaybank.runs.config.settings import Settings

GAMMA = 0.99
# `train_freq` is for one environment here. {"linear": x} decreases linearly from x to 0 over the run.
_FOR_IMAGES: dict[str, dict[str, Any]] = {
    "dqn": {
        "learning_rate": 1e-4,
        "batch_size": 32,
        "learning_starts": 100_000,
        "target_update_interval": 1000,
        "train_freq": 4,
        "gradient_steps": 1,
        "exploration_fraction": 0.1,
        "exploration_final_eps": 0.01,
    },
    "qrdqn": {
        "learning_rate": 5e-5,
        "batch_size": 32,
        "learning_starts": 50_000,
        "target_update_interval": 10_000,
        "train_freq": 4,
        "gradient_steps": 1,
        "exploration_fraction": 0.025,
        "exploration_final_eps": 0.01,
    },
    "ppo": {
        "learning_rate": {"linear": 2.5e-4},
        "clip_range": {"linear": 0.1},
        "n_steps": 128,
        "minibatches": 4,
        "n_epochs": 4,
        "vf_coef": 0.5,
        "ent_coef": 0.01,
    },
    "sac": {
        "learning_rate": 3e-4,
        "batch_size": 256,
        "learning_starts": 1000,
        "train_freq": 1,
        "gradient_steps": 1,
    },
    "td3": {
        "learning_rate": 1e-3,
        "batch_size": 256,
        "learning_starts": 1000,
        "train_freq": 1,
        "gradient_steps": 1,
        "noise_type": "normal",  # Without noise, TD3 would not explore.
        "noise_std": 0.1,
    },
}
# rl-zoo3's for CartPole.
_Q_FOR_VECTORS = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
_FOR_VECTORS: dict[str, dict[str, Any]] = {
    "dqn": _Q_FOR_VECTORS | {"policy_kwargs": {"net_arch": [256, 256]}},
    "qrdqn": _Q_FOR_VECTORS | {"policy_kwargs": {"net_arch": [256, 256], "n_quantiles": 10}},
    # SB3's defaults, with its rollout of 2,048 steps shared among 8 environments.
    "ppo": {"learning_rate": 3e-4, "clip_range": 0.2, "n_steps": 256, "minibatches": 32, "n_epochs": 10},
    "sac": _FOR_IMAGES["sac"],
    "td3": _FOR_IMAGES["td3"],
}


def suits_cnn(space: spaces.Space) -> bool:
    return is_image_space(space) and sorted(space.shape or ())[1] >= SMALLEST_CNN_INPUT


def hyperparameters(
    settings: Settings, observation_space: spaces.Space, given: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The arguments of the algorithm's constructor: those `given`, exactly, and the preset's for the rest."""
    given = given or {}
    return values.merged(_preset(settings, observation_space, given), given)


def _preset(settings: Settings, observation_space: spaces.Space, given: dict[str, Any]) -> dict[str, Any]:
    """The preset, fitted to the run's length and its environments."""
    assert settings.algo and settings.steps and settings.n_envs
    if isinstance(observation_space, spaces.Dict):
        policy = "MultiInputPolicy"
        images = any(map(suits_cnn, observation_space.values()))
    else:
        images = suits_cnn(observation_space)
        policy = "CnnPolicy" if images else "MlpPolicy"
    chosen: dict[str, Any] = {"policy": policy, "gamma": GAMMA}
    chosen |= (_FOR_IMAGES if images else _FOR_VECTORS)[settings.algo]
    steps = settings.steps
    n_envs = settings.n_envs

    if settings.algo == "ppo":
        # A short run gets two rollouts, because a falling learning rate is 0 by the last.
        chosen["n_steps"] = min(chosen["n_steps"], max(ceil(steps / n_envs / 2), 2))
        rollout = given.get("n_steps", chosen["n_steps"])
        minibatches = gcd(chosen.pop("minibatches"), rollout * n_envs)
        chosen["batch_size"] = max(rollout * n_envs // minibatches, gcd(rollout * n_envs, 2))
        return chosen

    chosen["learning_starts"] = min(chosen["learning_starts"], steps // 10, settings.buffer_size or steps)
    if "train_freq" in given:  # The preset's `gradient_steps` belongs with its own `train_freq`.
        return chosen | {"gradient_steps": 1}
    # SB3 counts `train_freq` in steps of the whole vector. Keep the updates for each transition the same.
    shared = gcd(chosen["train_freq"], n_envs)
    chosen["train_freq"] //= shared
    chosen["gradient_steps"] *= n_envs // shared
    if "target_update_interval" in chosen:
        chosen["target_update_interval"] = max(chosen["target_update_interval"], n_envs)
    return chosen


def for_new_length(chosen: dict[str, Any], old_steps: int, new_steps: int) -> dict[str, Any]:
    """For a run whose length has changed: exploration still ends at the same step."""
    if "exploration_fraction" not in chosen or old_steps == new_steps:
        return chosen
    return chosen | {"exploration_fraction": chosen["exploration_fraction"] * old_steps / new_steps}
