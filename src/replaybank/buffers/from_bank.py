"""Filling an SB3 buffer's ring from a bank's."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank._arguments import whole_number
from replaybank.bank import copying
from replaybank.bank.ring import GAMMA, Ring
from replaybank.bank.writing.intake import Steps
from replaybank.sampling.chain import TERMINATED, TRUNCATED
from replaybank.schema import action_scales
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS

_ROOM = 1_000_000  # for new steps beside those of a bank with no capacity; SB3's default `buffer_size`
_NONE_IS_NOT_GIVEN = "n_steps", "gamma", "scaled_actions"


def _refuse_other_actions(source: Ring, options: Mapping[str, Any]) -> None:
    space = source.schema.action_space
    if not source.action.is_flat:
        raise ValueError(f"SB3 cannot hold actions of {space}. Sample from the bank itself.")
    if options.get("action_space", space) != space:
        raise ValueError(f"The bank's action space is {space}. Leave action_space out.")
    if not options.get("scaled_actions", True) and action_scales.is_scaled_by_sb3(space):
        raise ValueError(
            "from_bank gives a buffer of scaled actions, as SB3's models need them. Leave scaled_actions "
            "out. If the bank is of a buffer that was filled with the environment's own actions, first set "
            "scaled_actions = False on that buffer."
        )


def _inherited(source: Ring, options: Mapping[str, Any]) -> dict[str, Any]:
    """The source's options, but for those that cannot be combined with the given ones."""
    schema = source.schema
    found = {name: value for name, value in source.buffer_options.items() if not name.startswith("_")}
    found["compression_method"] = schema.compression
    if not source.buffer_options.get("_awaits_gamma", source.gamma == GAMMA):
        found["gamma"] = source.gamma
    found["threads"] = source.asked_threads
    found["scaled_actions"] = schema.action_scale != action_scales.UNKNOWN or None
    if source.priorities is not None:
        found["alpha"] = source.priorities.alpha
        # A plain bank's priorities must be asked for, since SB3's own algorithms ignore the weights.
        found["prioritized"] = bool(source.buffer_options) and not options.get("optimize_memory_usage")
    needs_next_obs = any(map(options.get, ("prioritized", "handle_timeout_termination", "storage_device")))
    if schema.one_array and not needs_next_obs and options.get("n_steps", 1) == 1:
        found["optimize_memory_usage"] = True
    if "compression_kwargs" in options and schema.compression.startswith("zstd"):
        found["compression_method"] = "zstd"
    return found


def arguments(source: Ring, options: Mapping[str, Any]) -> dict[str, Any]:
    """What to build the buffer with."""
    schema = source.schema
    given = {name: x for name, x in options.items() if x is not None or name not in _NONE_IS_NOT_GIVEN}
    _refuse_other_actions(source, given)
    n_envs = whole_number("n_envs", given.get("n_envs", schema.n_envs), 1, MAX_ENVS)
    size = source.count + _ROOM if schema.grows else schema.capacity
    shapes = {
        "buffer_size": min(-(-size // n_envs) * n_envs, MAX_TRANSITIONS),
        "observation_space": schema.observation_space,
        "action_space": schema.action_space,
        "n_envs": n_envs,
    }
    return _inherited(source, given) | shapes | given


def _to_transpose(source: Ring, target: Ring) -> list[bool]:
    """For each array of the observation, whether it must be turned channel-first."""
    ours, theirs = source.observation.leaves, target.observation.leaves
    pairs = list(zip(ours, theirs, strict=False))
    turned = [
        a.shape != b.shape and len(a.shape) == 3 and (a.shape[2], *a.shape[:2]) == b.shape for a, b in pairs
    ]
    same = [
        (a.path, a.dtype) == (b.path, b.dtype) and (a.shape == b.shape or t)
        for (a, b), t in zip(pairs, turned, strict=True)
    ]
    if len(ours) != len(theirs) or not all(same):
        raise ValueError(
            f"The bank's observations are {source.schema.observation_space}, which do not fit "
            f"{target.schema.observation_space}. Leave observation_space out."
        )
    return turned


def fill(source: Ring, target: Ring, handles_timeouts: bool) -> None:
    turned, space, n_envs = _to_transpose(source, target), source.schema.action_space, target.schema.n_envs
    held = min(source.count - source.oldest, target.schema.capacity)
    if held % n_envs:
        warnings.warn(
            f"{held:,} transitions do not divide among {n_envs} environments, so the oldest {held % n_envs} "
            "are left out.",
            stacklevel=7,
        )
    if source.fields:
        warnings.warn(f"An SB3 buffer has no fields, so {list(source.fields)} are left out.", stacklevel=7)
    kept, actions = source.columns[1].array.dtype, target.columns[1]
    if actions.array.dtype.kind != "f":
        actions.keep_as(np.promote_types(kept, actions.array.dtype), 0)

    def convert(step: Steps) -> Steps:
        reward, action = step.columns
        if (source.schema.action_scale, target.schema.action_scale) == (action_scales.ENV, action_scales.SB3):
            action = action_scales.to_sb3(action, space)
        # In SB3 a step is terminal or timed out, never both.
        is_terminal = step.flags & (TERMINATED if handles_timeouts else TERMINATED | TRUNCATED) != 0
        flags = np.where(is_terminal, step.flags & ~np.uint8(TRUNCATED) | TERMINATED, step.flags)
        sides = [
            [side.transpose(0, 3, 1, 2) for side in pair] if turn else pair
            for pair, turn in zip(step.sides, turned, strict=True)
        ]
        return step._replace(sides=sides, columns=(reward, action), flags=flags.astype(np.uint8))

    copying.encode_again(source, copying.in_rows(source, held // n_envs, n_envs), target, convert)
