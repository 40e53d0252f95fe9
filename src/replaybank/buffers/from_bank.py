"""The options of an SB3 buffer that is made from a bank, and how its steps differ from the bank's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank._arguments import whole_number
from replaybank.bank.internals import Summary
from replaybank.bank.owners.rows import GAMMA
from replaybank.bank.writing.target import Steps
from replaybank.sampling.chain import TERMINATED, TRUNCATED
from replaybank.schema import action_scales
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS

_ROOM = 1_000_000  # for new steps beside those of a bank with no capacity; SB3's default `buffer_size`
_NONE_IS_NOT_GIVEN = "n_steps", "gamma", "scaled_actions"


def _refuse_other_actions(source: Summary, options: Mapping[str, Any]) -> None:
    space = source.schema.action_space
    if isinstance(space, spaces.Dict | spaces.Tuple):
        raise ValueError(f"SB3 cannot hold actions of {space}. Sample from the bank itself.")
    if options.get("action_space", space) != space:
        raise ValueError(f"The bank's action space is {space}. Leave action_space out.")
    if not options.get("scaled_actions", True) and action_scales.is_scaled_by_sb3(space):
        raise ValueError(
            "from_bank gives a buffer of scaled actions, as SB3's models need them. Leave scaled_actions "
            "out. If the bank is of a buffer that was filled with the environment's own actions, first set "
            "scaled_actions = False on that buffer."
        )


def _refuse_other_rewards(source: Summary) -> None:
    if shape := source.schema.reward_shape:
        raise ValueError(
            f"An SB3 buffer holds one reward for each step, but this bank's have the shape {shape}. Sample "
            "from the bank itself, or add its episodes to a new bank with one reward each."
        )
    if source.own_discounts:
        raise ValueError(
            f"An SB3 buffer has no place for a step's own discount, and {source.own_discounts:,} steps that "
            "did not terminate have one below 1. Sample from the bank itself, or set them all to 1 with "
            "bank.update(bank.ids, discount=1)."
        )


def _inherited(source: Summary, options: Mapping[str, Any]) -> dict[str, Any]:
    """The source's options, but for those that cannot be combined with the given ones."""
    schema = source.schema
    found = {name: value for name, value in source.owner_options.items() if not name.startswith("_")}
    found["compression_method"] = schema.compression
    if not source.owner_options.get("_awaits_gamma", source.gamma == GAMMA):
        found["gamma"] = source.gamma
    found["threads"] = source.asked_threads
    found["scaled_actions"] = source.action_scale != action_scales.UNKNOWN or None
    if source.alpha is not None:
        found["alpha"] = source.alpha
        # A plain bank's priorities must be asked for, since SB3's own algorithms ignore the weights.
        found["prioritized"] = bool(source.owner_options) and not options.get("optimize_memory_usage")
    needs_next_obs = any(map(options.get, ("prioritized", "handle_timeout_termination", "storage_device")))
    if source.one_array and not needs_next_obs and options.get("n_steps", 1) == 1:
        found["optimize_memory_usage"] = True
    if "compression_kwargs" in options and schema.compression.startswith("zstd"):
        found["compression_method"] = "zstd"
    return found


def arguments(source: Summary, options: Mapping[str, Any]) -> dict[str, Any]:
    """What to build the buffer with."""
    schema = source.schema
    given = {name: x for name, x in options.items() if x is not None or name not in _NONE_IS_NOT_GIVEN}
    _refuse_other_actions(source, given)
    _refuse_other_rewards(source)
    n_envs = whole_number("n_envs", given.get("n_envs", schema.n_envs), 1, MAX_ENVS)
    size = len(source.ids) + _ROOM if schema.grows else schema.capacity
    shapes = {
        "buffer_size": min(-(-size // n_envs) * n_envs, MAX_TRANSITIONS),
        "observation_space": schema.observation_space,
        "action_space": schema.action_space,
        "n_envs": n_envs,
    }
    return _inherited(source, given) | shapes | given


def with_sb3_ends(handles_timeouts: bool, steps: Steps) -> Steps:
    """In SB3 a step is terminal or timed out, never both."""
    is_terminal = steps.flags & (TERMINATED if handles_timeouts else TERMINATED | TRUNCATED) != 0
    flags = np.where(is_terminal, steps.flags & ~np.uint8(TRUNCATED) | TERMINATED, steps.flags)
    return steps._replace(flags=flags.astype(np.uint8))
