"""Checking the options of a replay buffer, when it is built, set later, or loaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer

from replaybank import _saved
from replaybank._arguments import either, fraction, true_false_or_none, whole_number
from replaybank.bank.owners.rows import Rows
from replaybank.device.torch_backend import find_device
from replaybank.sampling.n_step import MAX_STEPS

# These shape what is stored, so they cannot be changed afterwards.
FIXED = frozenset({"buffer_size", "n_envs", "optimize_memory_usage", "compression_method", "prioritized"})
# A buffer that is made from another's bank takes these over.
INHERITED = (
    *("device", "handle_timeout_termination", "normalize_images", "output_dtype"),
    *("n_steps", "alpha", "beta", "_initial_beta", "normalize", "_awaits_gamma"),
)
# These are saved beside the bank.
SAVED = {
    "handle_timeout_termination": bool,
    "normalize_images": bool,
    "output_dtype": str,
    "n_steps": int,
    "gamma": float,
    "alpha": float,
    "beta": float,
    "normalize": str,
}
CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "n_steps": partial(whole_number, high=MAX_STEPS),
    "gamma": fraction,
    "alpha": fraction,
    "beta": fraction,
    "output_dtype": partial(either, first="raw", second="float"),
    "normalize": partial(either, first="batch", second="buffer"),
    "scaled_actions": true_false_or_none,
}


def refuse_conflicts(buffer: Any, observation_space: spaces.Space, **changes: Any) -> None:
    if isinstance(buffer, DictReplayBuffer) and not isinstance(observation_space, spaces.Dict):
        raise ValueError(
            f"{type(buffer).__name__} needs a Dict observation space. Use CompressedReplayBuffer."
        )
    conflicts = {
        "handle_timeout_termination=True": changes.get(
            "handle_timeout_termination", buffer.handle_timeout_termination
        ),
        "n_steps above 1": changes.get("n_steps", buffer.n_steps) > 1,
        "prioritized=True": buffer.prioritized,
        "Dict observations": isinstance(observation_space, spaces.Dict),
    }
    if buffer.optimize_memory_usage and (found := [name for name, holds in conflicts.items() if holds]):
        raise ValueError(
            f"optimize_memory_usage=True overwrites terminal observations, so it cannot be combined with "
            f"{' or '.join(found)}. Leave it out: this buffer already stores each frame once."
        )


def storage_device(buffer: Any, device: th.device | str | None) -> th.device | None:
    if device is None:
        return None
    if why_host_only := buffer._WHY_HOST_ONLY:
        raise ValueError(f"{type(buffer).__name__} takes no storage_device: {why_host_only}. Leave it out.")
    if getattr(buffer, "optimize_memory_usage", False):
        raise ValueError(
            "optimize_memory_usage=True patches each batch on the host, so it cannot be combined with "
            "storage_device. Leave it out: this buffer already stores each frame once."
        )
    try:
        return find_device(device)
    except ValueError as error:
        raise ValueError(
            f"{error} To load a model that was saved with this storage_device, replace its buffer's "
            'arguments: custom_objects={"replay_buffer_kwargs": {}}, or "rollout_buffer_kwargs".'
        ) from None


def saved(state: _saved.State, rows: Rows) -> dict[str, Any]:
    """The constructor's arguments for the buffer that was saved with these rows."""
    schema = rows.schema
    space = schema.action_space
    nested = isinstance(space, spaces.MultiBinary) and len(space.shape) != 1
    flat = isinstance(space, spaces.Box | spaces.Discrete) or len(space.shape or ()) > 0
    _saved.expect(flat and not nested, "its action space is not one that SB3 stores")
    own = _saved.field(state, "options", dict)
    return {name: _saved.field(own, name, kind) for name, kind in SAVED.items()} | {
        "buffer_size": schema.capacity,
        "observation_space": schema.observation_space,
        "action_space": space,
        "n_envs": schema.n_envs,
        "optimize_memory_usage": rows.frames.one_array,
        "compression_method": schema.compression,
        "prioritized": rows.priorities is not None,
    }
