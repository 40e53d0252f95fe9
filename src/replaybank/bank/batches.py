"""The kinds of batch, and `Stats`."""

from typing import Any, Generic

import numpy as np
from typing_extensions import NamedTuple, TypeVar

Array = TypeVar("Array", default=Any)  # NumPy's, or that of a view's framework


class Batch(NamedTuple, Generic[Array]):
    """Transitions, as a named tuple of NumPy arrays whose first axis is the batch.

    Observations, actions and fields have the structure and dtype of their spaces.

    Example::

        batch = bank.sample(32, n_steps=3)
        next_value = np.zeros(32)  # your network's value of batch.next_obs
        target = batch.reward + batch.discount * next_value
    """

    obs: Any
    """The observation that the action was chosen for."""
    action: Any
    """The action taken."""
    reward: Array
    """The discounted sum over the window of `n_steps`; with a `reward_space`, for each entry."""
    next_obs: Any
    """The observation after the window's last step."""
    terminated: Array
    """Whether the window's last step reached a terminal state."""
    truncated: Array
    """Whether the episode was cut short there, by a time limit or a reset."""
    discount: Array
    """`gamma ** steps_taken` times those steps' own discounts, in the shape of `reward`.

    It is 0 if the episode terminated or there is no next observation.
    """
    id: np.ndarray
    """Names each transition for `get`, `update` and `update_priorities`. No id is used twice."""
    weight: Array
    """The importance weight; 1 without priorities. `get` gives 0 to a step that `sample` never draws."""
    fields: dict[str, Any]
    """The values of the bank's fields, by name."""


class Sequences(NamedTuple, Generic[Array]):
    """Consecutive steps, as a named tuple of NumPy arrays of shape `(batch_size, length, ...)`.

    The layout is that of RLDS. A step holds an observation, the action taken there and the reward that it
    earned. An episode ends with a closing step, which holds its last observation, zeros for the action,
    reward and fields, and the id -1. One with no final observation has no closing step.

    Example::

        sequences = bank.sample_sequences(16, 64, cross_episodes=True)
        rewards = sequences.reward[~sequences.is_last]  # without the closing steps
    """

    obs: Any
    """The observation of each step."""
    action: Any
    """The action taken there."""
    reward: Array
    """The reward that the action earned."""
    is_first: Array
    """Set on the first step of an episode."""
    is_last: Array
    """Set on closing steps."""
    is_terminal: Array
    """Set on the closing step of an episode that terminated."""
    id: np.ndarray
    """The id of each step's transition, for `update` and `update_priorities`."""
    weight: Array
    """The importance weight of each sequence, of shape `(batch_size,)`; 1 without priorities."""
    fields: dict[str, Any]
    """The values of the bank's fields, by name. Also each step's `"discount"`, if it has discounts."""


class Windows(NamedTuple, Generic[Array]):
    """Steps at chosen offsets from each of some transitions, as a named tuple of NumPy arrays.

    Each has the shape `(batch_size, len(offsets), ...)`, for its own offsets. A mask is true where the offset
    lies inside what is held of the episode, which includes its last observation.

    Example::

        windows = bank.sample_windows(32, obs=(-1, 0), action=range(16))
        assert windows.action.shape == windows.action_mask.shape == (32, 16)
    """

    obs: Any
    """The observations; for a `Dict`, only the `keys` asked for."""
    action: Any
    """The actions."""
    reward: Array
    """The rewards."""
    fields: dict[str, Any]
    """The values of the bank's fields, by name. Also each step's `"discount"`, if it has discounts."""
    is_terminal: Any
    """Goes with `obs`, and is set on the last observation of an episode that terminated."""
    obs_mask: Any
    """The mask of `obs`. With offsets for each key, this and `is_terminal` are dicts by key."""
    action_mask: Array
    """The mask of `action`."""
    reward_mask: Array
    """The mask of `reward`."""
    fields_mask: Array
    """The mask of `fields`."""
    id: np.ndarray
    """The id of the transition at offset 0, of shape `(batch_size,)`."""
    weight: Array
    """Its importance weight; 1 without priorities."""


class Stats(NamedTuple):
    """The statistics of one array over many transitions. Each is in float64, with that array's shape.

    Example::

        stats = bank.stats()["obs"]
        normalized = (bank.sample(32).obs - stats.mean) / stats.std
    """

    mean: np.ndarray
    """The mean."""
    std: np.ndarray
    """The standard deviation, as `np.std` gives it. It is 0 where nothing varies."""
    min: np.ndarray
    """The least value."""
    max: np.ndarray
    """The greatest value."""
    q01: np.ndarray
    """The quantile at 0.01, as `np.quantile` gives it."""
    q99: np.ndarray
    """The quantile at 0.99."""
