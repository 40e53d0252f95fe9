"""A dataset holds actions as the environment took them, whichever scale a buffer stores them in."""

from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.schema import action_scales

# Unscaling an action and scaling it again can change its last bit, so an export keeps what the buffer held.
EXACT_ACTIONS = "replaybank_scaled_action"


def must_unscale(space: spaces.Space, stored: np.ndarray, scale: str, scale_actions: bool | None) -> bool:
    """Whether an export has to unscale `stored`. The caller's `scale_actions` overrides `scale`."""
    if not action_scales.is_scaled_by_sb3(space):
        return False
    if scale_actions is None and scale == action_scales.UNKNOWN:
        raise ValueError(
            f"It is not known in which scale the actions of {space} were added. Pass scale_actions=True if "
            "they were scaled to [-1, 1], as SB3's models add them, or scale_actions=False if they are as "
            "the environment took them."
        )
    are_scaled = scale == action_scales.SB3 if scale_actions is None else bool(scale_actions)
    if are_scaled and not action_scales.may_be_scaled(stored):
        raise ValueError(
            "The buffer holds an action outside [-1, 1], so its actions are not scaled as SB3's are. Pass "
            "scale_actions=False to export them as they are."
        )
    return are_scaled


def scaled(actions: np.ndarray, space: spaces.Space, exact: Any) -> np.ndarray:
    """As SB3 stores them. `exact` is the episode's `EXACT_ACTIONS`, if it has any."""
    if exact is not None and np.array_equal(action_scales.to_env(exact[1:], space), actions):
        return exact[1:]
    return action_scales.to_sb3(actions, space)
