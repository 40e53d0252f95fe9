"""The two scales of a continuous action: the environment's, and the [-1, 1] of SB3's replay buffers."""

import numpy as np
from gymnasium import spaces

ENV, SB3, UNKNOWN = SCALES = "env", "sb3", "unknown"
HOW_TO_SAY = (
    "Say which with buffer.scaled_actions = True, if they were scaled to [-1, 1] as SB3's models add them, "
    "or False, if they are as the environment took them. replaybank.load opens a saved buffer."
)


def is_scaled_by_sb3(space: spaces.Space) -> bool:
    """Whether the actions that an SB3 model stores differ from those that the environment took."""
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()):
        return False
    return bool((space.low != -1).any() or (space.high != 1).any())


def may_be_scaled(actions: np.ndarray) -> bool:
    """Whether they all lie in [-1, 1], but for rounding."""
    return not (np.abs(actions) > 1.001).any()


def of_buffer(space: spaces.Space, are_scaled: bool | None) -> str:
    """The scale in an SB3 replay buffer, given its `scaled_actions`."""
    if not is_scaled_by_sb3(space):
        return ENV
    return {True: SB3, False: ENV, None: UNKNOWN}[are_scaled]


def as_given(scale: str) -> str:
    """The scale of what a `Bank` gives, for actions that are stored in `scale`."""
    return ENV if scale == SB3 else scale


def to_sb3(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """The operations of SB3's `scale_action`, in its order, so that the bits are the same."""
    assert isinstance(space, spaces.Box)
    span = np.where(space.high > space.low, space.high - space.low, 1)  # SB3 makes a fixed entry NaN
    return 2.0 * ((actions - space.low) / span) - 1.0


def to_env(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Likewise for `unscale_action`, whose result is what the environment took."""
    assert isinstance(space, spaces.Box)
    return space.low + (0.5 * (actions + 1.0) * (space.high - space.low))
