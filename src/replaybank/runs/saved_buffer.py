"""A model's replay buffer in a checkpoint, and the check that it is the buffer that the script asks for."""

from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

from replaybank.buffers.loading import load
from replaybank.collection import mark_gap
from replaybank.runs import checkpoint_sets as sets

_OPTIONS = (
    "buffer_size",
    "n_envs",
    "n_steps",
    "prioritized",
    "optimize_memory_usage",
    "handle_timeout_termination",
    "normalize_images",
    "output_dtype",
    "compression_method",
    "n_sampled_goal",
    "goal_selection_strategy",
    "copy_info_dict",
)


def _is_ours(buffer: Any) -> bool:
    return type(buffer).__module__.startswith("replaybank.")


def write(model: BaseAlgorithm, folder: Path) -> str | None:
    """Save the model's replay buffer, if it has one, and return the name of the file."""
    buffer = getattr(model, "replay_buffer", None)
    if buffer is None:
        return None
    if _is_ours(buffer):
        buffer.save(folder / sets.SNAPSHOT)
        return sets.SNAPSHOT
    # Only a pickle can hold SB3's buffers, or what a user's subclass adds.
    save_to_pkl(folder / sets.PICKLE, buffer)
    return sets.PICKLE


def _comparable(space: spaces.Space) -> Any:
    """To Gymnasium, `MultiBinary(3)` is not `MultiBinary([3])`, but a snapshot keeps only the shape."""
    if isinstance(space, spaces.Dict):
        return {key: _comparable(part) for key, part in space.items()}
    return spaces.MultiBinary(list(space.shape)) if isinstance(space, spaces.MultiBinary) else space


def _options(buffer: Any) -> dict[str, Any]:
    """The constructor arguments that have an effect on this buffer."""
    options = {name: getattr(buffer, name, None) for name in _OPTIONS}
    options |= {name: _comparable(getattr(buffer, name)) for name in ("observation_space", "action_space")}
    if (options["n_steps"] or 1) > 1:
        options["gamma"] = buffer.gamma
    if options["prioritized"] and hasattr(buffer, "anneal_beta"):
        annealed = buffer.beta
        buffer.anneal_beta(0)
        options |= {"alpha": buffer.alpha, "beta": buffer.beta}
        buffer.beta = annealed
    return options


def read(model: BaseAlgorithm, folder: Path, name: str | None) -> Any:
    """The saved buffer, ready to replace the model's. `name` is what `write` returned."""
    built = getattr(model, "replay_buffer", None)
    if built is None:
        return None
    # A pickle runs code, so it is opened only for a buffer that could not have been saved otherwise.
    ours = _is_ours(built)
    sets.expect_same(folder, "the buffer's file", name, sets.SNAPSHOT if ours else sets.PICKLE)
    saved = load(folder / sets.SNAPSHOT, built.device) if ours else load_from_pkl(folder / sets.PICKLE)
    kinds = (each.KIND if ours else type(each).__name__ for each in (saved, built))
    sets.expect_same(folder, "the buffer's kind", *kinds)
    old = _options(saved)
    for option, value in _options(built).items():
        sets.expect_same(folder, f"the buffer's {option}", old.get(option), value)
    saved.device = built.device
    if hasattr(built, "storage_device"):
        saved.storage_device = built.storage_device
    if isinstance(saved, HerReplayBuffer):
        saved.set_env(model.env)  # type: ignore[arg-type]
    mark_gap(saved)  # The environments start new episodes.
    return saved
