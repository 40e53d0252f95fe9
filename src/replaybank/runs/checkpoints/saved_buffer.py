"""A model's replay buffer in a checkpoint, and the check that it is the buffer that the script asks for."""

from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

from replaybank.bank.internals import Internals
from replaybank.buffers.internals import save_folder
from replaybank.buffers.replay import CompressedReplayBuffer
from replaybank.collection import mark_gap
from replaybank.loading import load
from replaybank.runs.checkpoints import buffer_directory, store

ON_DISK = "buffer_on_disk"  # in the manifest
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
    """Whether a snapshot can hold it. Any other buffer is pickled, which one on disk cannot be."""
    ours = type(buffer).__module__.startswith("replaybank.")
    if not ours and buffer_directory.of(buffer):
        raise ValueError(
            f"A checkpoint holds a {type(buffer).__name__} as a pickle, which would bring the whole buffer "
            "into memory. Leave out its directory, or use one of replaybank's own classes."
        )
    return ours


def begin(model: Any, checkpoints: Path) -> None:
    """Get the model's buffer ready for a run that has no checkpoint yet."""
    buffer = getattr(model, "replay_buffer", None)
    if _is_ours(buffer) and buffer_directory.of(buffer):
        model.replay_buffer = _for_model(buffer_directory.begin(buffer, checkpoints), model)


def write(model: BaseAlgorithm, folder: Path) -> dict[str, Any]:
    """Save the model's replay buffer, if it has one, and return what the manifest is to say of it.

    The pieces that the previous checkpoint holds are linked, and not written again.
    """
    buffer = getattr(model, "replay_buffer", None)
    if buffer is None:
        return {"buffer": None, ON_DISK: False}
    if _is_ours(buffer):
        previous = store.newest(folder.parent)
        save_folder(buffer, folder / store.SNAPSHOT, [previous / store.SNAPSHOT] if previous else [])
        return {"buffer": store.SNAPSHOT, ON_DISK: buffer_directory.of(buffer) is not None}
    # Only a pickle can hold SB3's buffers, or what a user's subclass adds.
    save_to_pkl(folder / store.PICKLE, buffer)
    return {"buffer": store.PICKLE, ON_DISK: False}


def for_reading(checkpoint: Path, manifest: dict[str, Any]) -> Any:
    """A checkpoint's snapshot. That of a buffer on disk stays in its files: it may not fit in memory."""
    snapshot = checkpoint / store.SNAPSHOT
    return buffer_directory.mapped(snapshot) if manifest[ON_DISK] else load(snapshot, "cpu")


def _comparable(space: spaces.Space) -> Any:
    """To Gymnasium, `MultiBinary(3)` is not `MultiBinary([3])`, but old snapshots keep only the shape."""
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


def _for_model(buffer: Any, model: Any) -> Any:
    """Where and how a buffer samples is for the script to say."""
    built = model.replay_buffer
    buffer.device = built.device
    if isinstance(built, CompressedReplayBuffer):
        buffer.gamma = built.gamma  # With one-step returns it may have changed, and only the bank reads it.
        buffer.storage_device = built.storage_device
        buffer.threads = Internals(built.bank).summary().asked_threads
    if isinstance(buffer, HerReplayBuffer) and buffer is not built:
        buffer.set_env(model.env)
    return buffer


def read(model: BaseAlgorithm, folder: Path, name: str | None) -> Any:
    """The saved buffer, ready to replace the model's. `name` is that of its file, from the manifest.

    If the model's buffer has a directory, that is taken back to the checkpoint, once all else is checked.
    """
    built = getattr(model, "replay_buffer", None)
    if built is None:
        return None
    # A pickle runs code, so it is opened only for a buffer that could not have been saved otherwise.
    ours = _is_ours(built)
    store.expect_same(folder, "the buffer's file", name, store.SNAPSHOT if ours else store.PICKLE)
    snapshot = folder / store.SNAPSHOT
    to_disk = buffer_directory.of(built) is not None
    if not ours:
        saved = load_from_pkl(folder / store.PICKLE)
    else:
        saved = buffer_directory.mapped(snapshot) if to_disk and snapshot.is_dir() else load(snapshot, "cpu")
    kinds = (each.KIND if ours else type(each).__name__ for each in (saved, built))
    store.expect_same(folder, "the buffer's kind", *kinds)
    old = _options(saved)
    for option, value in _options(built).items():
        store.expect_same(folder, f"the buffer's {option}", old.get(option), value)
    if to_disk:
        saved = buffer_directory.resumed(built, saved, snapshot)
    mark_gap(_for_model(saved, model))  # The environments start new episodes.
    return saved
