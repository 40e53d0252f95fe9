"""The scale in which a replay buffer, ours or SB3's, takes continuous actions."""

from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.schema.action_scales import is_scaled_by_sb3


def check_actions(played: spaces.Space, buffer: Any) -> None:
    """A `Box` must have the buffer's bounds too, since they say what a scaled action means."""
    stored = buffer.action_space
    fits = played == stored
    if isinstance(played, spaces.Box) and isinstance(stored, spaces.Box) and played.shape == stored.shape:
        fits = np.allclose([played.low, played.high], [stored.low, stored.high])  # whatever their dtypes
    if not fits:
        raise ValueError(
            f"The environment's action space is {played}, but the buffer's is {stored}. Build the buffer "
            "from the environment's spaces."
        )


def takes_scaled(buffer: Any) -> bool:
    """Whether to scale the actions to [-1, 1], as SB3's models do. Whole numbers would not survive it."""
    space = buffer.action_space
    if is_scaled_by_sb3(space):
        return getattr(buffer, "scaled_actions", None) is not False
    # SB3 scales from [-1, 1] too, which rounds.
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()


def note_scale(buffer: Any, are_scaled: bool) -> None:
    """Tell a buffer that is about to get its first actions in which scale they come, for its exports."""
    is_unknown = is_scaled_by_sb3(buffer.action_space) and getattr(buffer, "scaled_actions", None) is None
    if is_unknown and not buffer.size():
        buffer.scaled_actions = are_scaled
