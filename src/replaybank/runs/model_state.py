"""What a checkpoint holds of an SB3 model, and how it goes back into one."""

import pickle
import zipfile
from collections import deque
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import (
    load_from_pkl,
    load_from_zip_file,
    recursive_setattr,
    save_to_pkl,
)

from replaybank.buffers.loading import load
from replaybank.collection.replay_sink import mark_gap
from replaybank.runs import checkpoint_sets as sets
from replaybank.runs import files

_PUBLIC_COUNTERS = ("num_timesteps", "learning_starts", "exploration_rate")
_NOT_COUNTERS = ("_stats_window_size", "_custom_logger")
_BUFFER_SETTINGS = ("buffer_size", "n_envs", "observation_space", "action_space", "n_steps", "prioritized")


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).item() for name, value in values.items() if isinstance(value, Real)}


def _counters(model: BaseAlgorithm) -> dict[str, Any]:
    """SB3's algorithms keep their settings in public attributes, and count in private ones."""
    return {
        name: value
        for name, value in _numbers(vars(model)).items()
        if name in _PUBLIC_COUNTERS or (name.startswith("_") and name not in _NOT_COUNTERS)
    }


def _statistics(model: BaseAlgorithm) -> dict[str, RunningMeanStd]:
    env = model.get_vec_normalize_env()
    if env is None:
        return {}
    found = {"returns": env.ret_rms}
    observations = vars(env).get("obs_rms", {})
    if isinstance(observations, dict):
        return found | {f"observations/{key}": each for key, each in observations.items()}
    return found | {"observations": observations}


def _is_ours(buffer: Any) -> bool:
    return type(buffer).__module__.startswith("replaybank.")


def write(model: BaseAlgorithm, folder: Path) -> None:
    model.save(folder / sets.MODEL)
    buffer, buffer_file = getattr(model, "replay_buffer", None), None
    if _is_ours(buffer):
        buffer.save(folder / (buffer_file := sets.SNAPSHOT))  # type: ignore[union-attr]
    elif buffer is not None:  # Only a pickle can hold SB3's buffers, or what a user's subclass adds.
        save_to_pkl(folder / (buffer_file := sets.PICKLE), buffer)
    normalization = {
        name: {"mean": each.mean.tolist(), "var": each.var.tolist(), "count": float(each.count)}
        for name, each in _statistics(model).items()
    }
    manifest = {
        "algorithm": type(model).__name__,
        "n_envs": model.n_envs,
        "counters": _counters(model),
        "recent_episodes": [_numbers(episode) for episode in model.ep_info_buffer or ()],
        "recent_successes": [float(success) for success in model.ep_success_buffer or ()],
        "normalization": normalization or None,
        "buffer": buffer_file,
    }
    files.write_record(folder / sets.MANIFEST, sets.VERSION, manifest)


def _expect_same(folder: Path, what: str, saved: Any, built: Any) -> None:
    if saved != built:
        raise ValueError(
            f"The checkpoint {folder} does not fit this model: {what} was {saved}, and is now {built}. "
            "Build the model as it was built then, or use another folder."
        )


def _read_weights(model: BaseAlgorithm, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    damaged = ValueError(f"{folder / sets.MODEL} is damaged or cut off.")
    try:
        with (folder / sets.MODEL).open("rb") as file:  # Without its data, no code in the file is run.
            _, parameters, variables = load_from_zip_file(file, load_data=False, device=model.device)
    except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise damaged from error
    if "policy" not in parameters:  # A file that is cut off can open as one of the zip files inside it.
        raise damaged
    own: dict[str, Any] = model.get_parameters()
    _expect_same(folder, "the list of its parts", sorted(parameters), sorted(own))
    saved, built = (
        {name: tuple(weights.shape) for name, weights in each["policy"].items()}  # type: ignore[union-attr]
        for each in (parameters, own)
    )
    for name in saved | built:
        _expect_same(folder, f"the shape of {name}", saved.get(name), built.get(name))
    return parameters, variables or {}


def _read_buffer(model: BaseAlgorithm, folder: Path, name: str | None) -> Any:
    built = getattr(model, "replay_buffer", None)
    if built is None:
        return None
    # A pickle runs code, so it is opened only for a buffer that could not have been saved otherwise.
    ours = _is_ours(built)
    _expect_same(folder, "the buffer's file", name, sets.SNAPSHOT if ours else sets.PICKLE)
    saved = load(folder / sets.SNAPSHOT, model.device) if ours else load_from_pkl(folder / sets.PICKLE)
    _expect_same(folder, "the buffer's kind", *(b.KIND if ours else type(b).__name__ for b in (saved, built)))
    for setting in _BUFFER_SETTINGS + (("gamma",) if getattr(built, "n_steps", 1) > 1 else ()):
        _expect_same(folder, f"the buffer's {setting}", *(getattr(b, setting, None) for b in (saved, built)))
    saved.device = model.device
    if hasattr(built, "storage_device"):
        saved.storage_device = built.storage_device
    if isinstance(saved, HerReplayBuffer):
        saved.set_env(model.env)  # type: ignore[arg-type]
    mark_gap(saved)  # The environments start afresh.
    return saved


def _read_statistics(model: BaseAlgorithm, folder: Path, saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    built = _statistics(model)
    _expect_same(folder, "what VecNormalize tracks", sorted(saved), sorted(built))
    try:
        return {
            name: {key: np.array(saved[name][key], float).reshape(each.mean.shape) for key in ("mean", "var")}
            | {"count": float(saved[name]["count"])}
            for name, each in built.items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The VecNormalize statistics in {folder} do not fit this model's.") from error


def restore(model: BaseAlgorithm, folder: Path) -> None:
    """Everything is read and checked before the model is touched."""
    manifest = sets.read_manifest(folder)
    _expect_same(folder, "the algorithm", manifest["algorithm"], type(model).__name__)
    _expect_same(folder, "n_envs", manifest["n_envs"], model.n_envs)
    counters = _numbers(manifest["counters"])
    if counters != manifest["counters"] or counters.get("num_timesteps") != sets.steps_of(folder):
        raise ValueError(f"{folder / sets.MANIFEST} is damaged: its counters do not match the checkpoint.")
    statistics = _read_statistics(model, folder, manifest["normalization"] or {})
    parameters, variables = _read_weights(model, folder)
    buffer = _read_buffer(model, folder, manifest["buffer"])

    model.set_parameters(parameters, device=model.device)
    for name, variable in variables.items():
        if variable is not None:  # In place, because an optimiser refers to it.
            recursive_setattr(model, f"{name}.data", variable.data)
    if buffer is not None:
        model.replay_buffer = buffer  # type: ignore[attr-defined]
    for name, each in _statistics(model).items():
        vars(each).update(statistics[name])
    vars(model).update(counters)
    model.ep_info_buffer = deque(manifest["recent_episodes"], model._stats_window_size)
    model.ep_success_buffer = deque(manifest["recent_successes"], model._stats_window_size)
    model._last_obs = None
    if model.seed is not None:
        # The run's own seed would play its first games and random actions over again.
        mixed = np.random.default_rng([model.seed, model.num_timesteps])
        model.set_random_seed(int(mixed.integers(1 << 30)))
