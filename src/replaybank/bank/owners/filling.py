"""Copying any bank into an owner's empty rows."""

import warnings
from collections.abc import Callable

from replaybank.bank.making import copying
from replaybank.bank.owners.rows import Rows
from replaybank.bank.ring import Ring
from replaybank.bank.writing.target import Steps
from replaybank.schema import action_scales


def _to_transpose(source: Ring, target: Rows) -> list[bool]:
    """For each array of the observation, whether it must be turned channel-first."""
    ours = source.observation.leaves
    theirs = target.frames.observation.leaves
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


def _warn_of_losses(source: Ring, dead_ends: int, held: int, n_envs: int) -> None:
    if dead_ends:
        warnings.warn(
            f"{dead_ends:,} episodes have no final observation and did not terminate. SB3 would "
            "bootstrap from their last steps, so those are left out, with the episodes' meta.",
            stacklevel=7,
        )
    if held % n_envs:
        warnings.warn(
            f"{held:,} transitions do not divide among {n_envs} environments, so the oldest {held % n_envs} "
            "are left out.",
            stacklevel=7,
        )
    if source.schema.fields:
        warnings.warn(
            f"An SB3 buffer has no fields, so {list(source.schema.fields)} are left out.", stacklevel=7
        )


def fill(target: Rows, source: Ring, convert: Callable[[Steps], Steps]) -> None:
    """Copy the newest transitions that fit. `convert` makes the owner's own changes to them."""
    turned = _to_transpose(source, target)
    n_envs = target.schema.n_envs
    dead_ends = copying.count_dead_ends(source)
    held = min(source.count - source.oldest - dead_ends, target.schema.capacity)
    _warn_of_losses(source, dead_ends, held, n_envs)

    def fitted(steps: Steps) -> Steps:
        reward, action = steps.columns
        if (source.action_scale, target.action_scale) == (action_scales.ENV, action_scales.SB3):
            action = action_scales.to_sb3(action, source.schema.action_space)
        sides = [
            [side.transpose(0, 3, 1, 2) for side in pair] if turn else pair
            for pair, turn in zip(steps.sides, turned, strict=True)
        ]
        return convert(steps._replace(sides=sides, columns=(reward, action)))

    def copy() -> None:
        copying.encode_again(source, copying.in_rows(source, held // n_envs, n_envs), target._ring, fitted)

    target.create(copy)
