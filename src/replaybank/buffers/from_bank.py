"""Filling an SB3 buffer's ring from a bank's."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank._arguments import whole_number
from replaybank.bank import copying
from replaybank.bank.intake import Rows
from replaybank.bank.ring import Ring
from replaybank.sampling.chain import TERMINATED, TRUNCATED
from replaybank.schema import action_scales
from replaybank.schema.schema import MAX_ENVS


def arguments(source: Ring, options: Mapping[str, Any]) -> dict[str, Any]:
    """What to build the buffer with."""
    schema = source.schema
    if not source.action.is_flat:
        raise ValueError(f"SB3 cannot hold actions of {schema.action_space}. Sample from the bank itself.")
    if options.get("action_space", schema.action_space) != schema.action_space:
        raise ValueError(f"The bank's action space is {schema.action_space}. Leave action_space out.")
    n_envs = whole_number("n_envs", options.get("n_envs", schema.n_envs), 1, MAX_ENVS)
    size = max(source.count, 1) if schema.grows else schema.capacity
    inherited = {name: value for name, value in source.buffer_options.items() if not name.startswith("_")}
    if source.buffer_options and source.priorities is not None:
        inherited["prioritized"] = True
    if schema.one_array and not options.keys() & {"n_steps", "prioritized", "handle_timeout_termination"}:
        inherited["optimize_memory_usage"] = True
    if options.get("optimize_memory_usage"):
        inherited.pop("prioritized", None)
    is_known = schema.action_scale != action_scales.UNKNOWN
    if "scaled_actions" in options and is_known and not options["scaled_actions"]:
        raise ValueError("from_bank scales the actions, as SB3's models need them. Leave scaled_actions out.")
    return (
        inherited
        | {
            "buffer_size": -(-size // n_envs) * n_envs,
            "observation_space": schema.observation_space,
            "action_space": schema.action_space,
            "n_envs": n_envs,
            "compression_method": schema.compression,
            "gamma": source.gamma,
            "threads": source.asked_threads,
            "scaled_actions": is_known or None,
        }
        | {
            name: value
            for name, value in options.items()
            if value is not None or name not in ("n_steps", "gamma")
        }
    )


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

    def convert(step: Rows) -> Rows:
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
