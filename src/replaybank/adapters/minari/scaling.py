"""SB3 stores bounded `Box` actions scaled to [-1, 1]. A dataset holds them as the environment took them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.bank.outline import outline
from replaybank.bank.readable import Readable
from replaybank.schema.action_scales import is_scaled_by_sb3

# Unscaling an action and scaling it again can change its last bit, so an export keeps what the buffer held.
EXACT_ACTIONS = "replaybank_scaled_action"
_LIMIT = 1.001  # scaling an action at a bound can round to just past 1


def is_scalable(space: spaces.Space) -> bool:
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


def _largest_action(bank: Readable) -> float:
    return float(np.abs(outline(bank).actions[0]).max(initial=0))


def check_scaled(bank: Readable) -> None:
    """Refuse actions that SB3 cannot have scaled, since unscaling them would change them."""
    refuse_integers(bank.action_space)
    if is_scaled_by_sb3(bank.action_space) and not (largest := _largest_action(bank)) <= _LIMIT:
        raise ValueError(
            f"The buffer holds an action of size {largest:g}, so its actions are not scaled to [-1, 1] as "
            "SB3's are. Pass scale_actions=False to export them as they are."
        )
