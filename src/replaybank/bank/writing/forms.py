"""What each value of a step must be. The core checks that, and these functions convert what is not so yet."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from replaybank import _core
from replaybank.sampling import priorities
from replaybank.schema import values
from replaybank.schema.tree import Leaf, Tree

_FLOAT = np.dtype(np.float32)
_BOOL = np.dtype(bool)


def per_transition(name: str, value: Any, lead: tuple[int, ...]) -> np.ndarray:
    array = values.numeric(name, value)
    if array.shape != lead:
        wanted = "one value for each transition" if lead else "a single value"
        raise ValueError(f"{name} has shape {array.shape}, but needs {lead}: {wanted}.")
    return array.reshape(-1)


def length(reward: Any) -> int:
    if not (shape := values.numeric("reward", reward).shape):
        raise ValueError("reward is a single value, but needs a first axis with an entry for each step.")
    return shape[0]


def given_priorities(is_prioritized: bool, priority: Any, lead: tuple[int, ...]) -> np.ndarray | None:
    if priority is None:
        return None
    if not is_prioritized:
        raise ValueError("There are no priorities to give. Build the bank with prioritized=True.")
    array = values.numeric("priority", priority)
    array = per_transition("priority", array if array.ndim else np.broadcast_to(array, lead), lead)
    return priorities.checked(array.astype(np.float64))


def shaped_rewards(reward: Any, lead: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """With `lead` as a single axis."""
    array = values.numeric("reward", reward)
    if array.shape == lead + shape:
        return array.reshape(-1, *shape)
    if shape:
        wanted = "the shape of reward_space" + " for each transition" * bool(lead)
        wanted += ". For a single reward, build the bank with reward_space=None"
    else:
        wanted = "one value for each transition" if lead else "a single value"
        if array.shape[: len(lead)] == lead and prod(array.shape[len(lead) :]) > 1:
            wanted += ". For several rewards a step, build the bank with a reward_space"
    raise ValueError(f"reward has shape {array.shape}, but needs {lead + shape}: {wanted}.")


def _rewards(shape: tuple[int, ...], reward: Any, lead: tuple[int, ...]) -> np.ndarray:
    array = shaped_rewards(reward, lead, shape)
    return values.cast(
        "reward", array if array.dtype.kind == "f" else array.astype(float), _FLOAT, "a reward"
    )


def flags(name: str, value: Any, lead: tuple[int, ...]) -> np.ndarray:
    array = per_transition(name, value, lead)
    if array.dtype != _BOOL and not values.survives(array, _BOOL):
        raise ValueError(
            f"{name} must be true or false, or 1 or 0, not {np.array2string(array, threshold=16)}."
        )
    return array.astype(_BOOL, copy=False)


def _leaf_form(name: str, leaf: Leaf) -> _core.Form:
    low, high = (np.ravel(bound).tolist() for bound in leaf.range) if leaf.range else ([], [])
    return _core.Form(leaf.dtype, leaf.shape, low, high, leaf.takes_whole_floats, partial(leaf.check, name))


def _flag_form(name: str) -> _core.Form:
    return _core.Form(_BOOL, (), [], [], True, partial(flags, name))


class StepForm:
    """`check` takes a step's arrays in the order of `split`, and the shape that each begins with.

    It gives a pair for each array of the observation, the columns, whether a pair may be one array, the
    episode flags, and whether an episode ends.
    """

    def __init__(
        self, observation: Tree, action: Tree, fields: dict[str, Tree], reward_shape: tuple[int, ...]
    ) -> None:
        self._observation = observation
        self._action = action
        self._fields = fields
        self.is_flat = observation.is_flat and action.is_flat and not fields  # so there is nothing to split
        sides = [_leaf_form(name, leaf) for name in ("obs", "next_obs") for leaf in observation.leaves]
        columns = [_core.Form(_FLOAT, reward_shape, [], [], True, partial(_rewards, reward_shape))]
        for name, tree in [("action", action), *fields.items()]:
            columns += [_leaf_form(name, leaf) for leaf in tree.leaves]
        ends = [_flag_form(name) for name in ("terminated", "truncated")]
        self.check = _core.StepForm(len(observation.leaves), sides + columns + ends).check_with_ends
        self.check_columns = _core.StepForm(0, columns).check
        # Where each column is in a chunk, whose fields are in the order of their names.
        by_name = [*action.leaves, *(leaf for name in sorted(fields) for leaf in fields[name].leaves)]
        places = {leaf: place for place, leaf in enumerate(by_name, 1)}
        self.places_in_chunk = [
            0,
            *(places[leaf] for tree in (action, *fields.values()) for leaf in tree.leaves),
        ]

    def refuse_unknown_fields(self, given: Mapping[str, Any]) -> None:
        if unknown := [name for name in given if name not in self._fields]:
            raise ValueError(
                f"The bank has no field {unknown[0]!r}; its fields are {list(self._fields)}. "
                f"Declare it when you build the bank: fields={{{unknown[0]!r}: space}}. Or call add_field."
            )

    def _split_columns(self, reward: Any, action: Any, fields: Mapping[str, Any]) -> list[Any]:
        if fields.keys() != self._fields.keys():
            self.refuse_unknown_fields(fields)
            missing = next(name for name in self._fields if name not in fields)
            raise ValueError(f"The field {missing!r} is missing. Pass {missing}=... to every add.")
        found = [reward, *self._action.split("action", action)]
        for name, tree in self._fields.items():
            found += tree.split(name, fields[name])
        return found

    def split(
        self, obs: Any, next_obs: Any, reward: Any, action: Any, fields: Mapping[str, Any], *ends: Any
    ) -> list[Any]:
        """`ends` are `terminated` and `truncated`."""
        sides = self._observation.split("obs", obs) + self._observation.split("next_obs", next_obs)
        return [*sides, *self._split_columns(reward, action, fields), *ends]

    def columns(
        self, reward: Any, action: Any, fields: Mapping[str, Any], lead: tuple[int, ...]
    ) -> list[np.ndarray]:
        """Check these alone."""
        return self.check_columns(self._split_columns(reward, action, fields), lead)[1]
