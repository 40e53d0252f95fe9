"""What a replay buffer saves besides its bank. Its snapshot and its pickle hold the same state."""

from typing import Any

from gymnasium import spaces

from replaybank import _saved
from replaybank.bank.ring import Ring

# The options that the ring does not keep.
_OPTIONS = {
    "handle_timeout_termination": bool,
    "normalize_images": bool,
    "output_dtype": str,
    "n_steps": int,
    "gamma": float,
    "alpha": float,
    "beta": float,
    "normalize": str,
}


def options(buffer: Any) -> _saved.State:
    return {name: kind(getattr(buffer, name)) for name, kind in _OPTIONS.items()}


def arguments(state: _saved.State, ring: Ring) -> dict[str, Any]:
    """The constructor's arguments for a buffer that can hold this saved ring."""
    schema, saved, space = ring.schema, _saved.field(state, "options", dict), ring.schema.action_space
    saved = {"normalize": "buffer"} | saved  # the only way before version 7
    nested = isinstance(space, spaces.MultiBinary) and len(space.shape) != 1
    flat = isinstance(space, spaces.Box | spaces.Discrete) or len(space.shape or ()) > 0
    _saved.expect(flat and not nested, "its action space is not one that SB3 stores")
    in_rows = schema.capacity % schema.n_envs == ring.count % schema.n_envs == len(ring.boundaries.links) == 0
    _saved.expect(in_rows and not schema.fields, "its transitions are not in rows")
    return {name: _saved.field(saved, name, kind) for name, kind in _OPTIONS.items()} | {
        "buffer_size": schema.capacity,
        "observation_space": schema.observation_space,
        "action_space": space,
        "n_envs": schema.n_envs,
        "optimize_memory_usage": schema.one_array,
        "compression_method": schema.compression,
        "prioritized": ring.priorities is not None,
    }
