"""SB3 stores bounded `Box` actions scaled to [-1, 1]. A dataset holds them as the environment took them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.bank.bank import Bank, ring_of

# Unscaling an action and scaling it again can change its last bit, so an export keeps what the buffer held.
EXACT_ACTIONS = "replaybank_scaled_action"
_LIMIT = 1.001  # scaling an action at a bound can round to just past 1


def is_scaled(space: spaces.Space) -> bool:
    """Whether SB3 scales this space's actions."""
    return isinstance(space, spaces.Box) and space.is_bounded()


def refuse_integers(space: spaces.Space) -> None:
    if np.dtype(space.dtype).kind != "f":
        raise ValueError(
            f"The actions of {space} are whole numbers, which do not survive scaling to [-1, 1]. Pass "
            "scale_actions=False if the buffer holds them as the environment takes them."
        )


def unscaled(actions: np.ndarray, space: Any) -> np.ndarray:
    """As SB3 hands them to the environment."""
    return (space.low + 0.5 * (actions + 1.0) * (space.high - space.low)).astype(space.dtype)


def scaled(actions: np.ndarray, space: Any, exact: np.ndarray | None) -> np.ndarray:
    """As SB3 stores them. `exact` is the episode's `EXACT_ACTIONS`, if it has any."""
    if exact is not None and np.array_equal(unscaled(exact[1:], space), actions):
        return exact[1:]
    return 2.0 * ((actions - space.low) / np.where(space.high > space.low, space.high - space.low, 1)) - 1.0


def _largest_action(bank: Bank) -> float:
    ring = ring_of(bank)
    with ring.lock:
        numbers = np.arange(ring.oldest, ring.count)
        [column] = ring.columns[ring.action_columns]
        return float(np.abs(column.take(numbers, numbers % ring.schema.capacity)).max(initial=0))


def must_unscale(bank: Bank, scale_actions: bool | None) -> bool:
    """Whether an export unscales the bank's actions. With None, they must be evidently unscaled already."""
    space: Any = bank.action_space
    if not is_scaled(space) or (scale_actions is not None and not scale_actions):
        return False
    if scale_actions:
        refuse_integers(space)
        if not (largest := _largest_action(bank)) <= _LIMIT:
            raise ValueError(
                f"The buffer holds an action of size {largest:g}, so its actions are not scaled to [-1, 1] "
                "as SB3's are. Pass scale_actions=False to export them as they are."
            )
        return True
    scaling_changes = space.dtype.kind == "f" and ((space.low != -1).any() or (space.high != 1).any())
    if scaling_changes and _largest_action(bank) <= _LIMIT:
        raise ValueError(
            f"Every action lies in [-1, 1] while the space is {space}, so SB3 may have scaled them. Pass "
            "scale_actions=True if the bank came from an SB3 buffer, or scale_actions=False if it holds "
            "actions as the environment took them."
        )
    return False
