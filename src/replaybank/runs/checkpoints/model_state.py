"""What a checkpoint holds of an SB3 model, and how it goes back into one."""

from collections import deque
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.runs import files
from replaybank.runs.checkpoints import saved_buffer, store, weights

_PUBLIC_COUNTERS = ("num_timesteps", "learning_starts", "exploration_rate", "reset_idx")  # the last is SBX's
_NOT_COUNTERS = ("_stats_window_size", "_custom_logger")


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).item() for name, value in values.items() if isinstance(value, Real)}


def _counters(model: BaseAlgorithm) -> dict[str, Any]:
    """SB3's algorithms keep their settings in public attributes, and count in private ones."""
    return {
        name: value
        for name, value in _numbers(vars(model)).items()
        if name in _PUBLIC_COUNTERS or (name.startswith("_") and name not in _NOT_COUNTERS)
    }


def _statistics(env: VecNormalize | None) -> dict[str, RunningMeanStd]:
    if env is None:
        return {}
    found = {"returns": env.ret_rms}
    observations = vars(env).get("obs_rms", {})
    if isinstance(observations, dict):
        return found | {f"observations/{key}": each for key, each in observations.items()}
    return found | {"observations": observations}


def write(model: BaseAlgorithm, folder: Path) -> None:
    weights.write(model, folder)
    about_buffer = saved_buffer.write(model, folder)
    normalization = {
        name: {"mean": each.mean.tolist(), "var": each.var.tolist(), "count": float(each.count)}
        for name, each in _statistics(model.get_vec_normalize_env()).items()
    }
    manifest = {
        "algorithm": type(model).__name__,
        "n_envs": model.n_envs,
        "counters": _counters(model),
        "recent_episodes": [_numbers(episode) for episode in model.ep_info_buffer or ()],
        "recent_successes": [float(success) for success in model.ep_success_buffer or ()],
        "normalization": normalization or None,
    }
    files.write_record(folder / store.MANIFEST, store.VERSION, manifest | about_buffer)


def read_statistics(env: VecNormalize | None, folder: Path, saved: dict[str, Any]) -> Callable[[], None]:
    """Check a manifest's statistics, and return the function that puts them into `env`."""
    built = _statistics(env)
    store.expect_same(folder, "what VecNormalize tracks", sorted(saved), sorted(built))
    try:
        checked = {
            name: {key: np.array(saved[name][key], float).reshape(each.mean.shape) for key in ("mean", "var")}
            | {"count": float(saved[name]["count"])}
            for name, each in built.items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The VecNormalize statistics in {folder} do not fit this model's.") from error

    def load() -> None:
        for name, each in built.items():
            vars(each).update(checked[name])

    return load


def restore(model: BaseAlgorithm, folder: Path) -> None:
    """Everything is read and checked before the model is touched."""
    manifest = store.read_manifest(folder)
    store.expect_same(folder, "the algorithm", manifest["algorithm"], type(model).__name__)
    store.expect_same(folder, "n_envs", manifest["n_envs"], model.n_envs)
    counters = _numbers(manifest["counters"])
    if counters != manifest["counters"] or counters.get("num_timesteps") != store.steps_of(folder):
        raise ValueError(f"{folder / store.MANIFEST} is damaged: its counters do not match the checkpoint.")
    load_statistics = read_statistics(model.get_vec_normalize_env(), folder, manifest["normalization"] or {})
    # Only the 0 that follows `warm_up` is state; other values are the script's.
    if counters.get("learning_starts"):
        del counters["learning_starts"]
    load_weights = weights.read(model, folder)
    buffer = saved_buffer.read(model, folder, manifest["buffer"])

    load_weights()
    if buffer is not None:
        model.replay_buffer = buffer  # type: ignore[attr-defined]
    load_statistics()
    vars(model).update(counters)
    model.ep_info_buffer = deque(manifest["recent_episodes"], model._stats_window_size)
    model.ep_success_buffer = deque(manifest["recent_successes"], model._stats_window_size)
    model._last_obs = None
    if model.seed is not None:
        # The run's own seed would play its first episodes and random actions again.
        mixed = np.random.default_rng([model.seed, model.num_timesteps])
        model.set_random_seed(int(mixed.integers(1 << 30)))
