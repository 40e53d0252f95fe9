"""MLPro's spaces as Gymnasium's."""

import numpy as np
from gymnasium import spaces
from mlpro.bf.math import Dimension, Set

_INTEGER_SETS = (Dimension.C_BASE_SET_Z, Dimension.C_BASE_SET_N)


def observation_box(space: Set) -> spaces.Box:
    """One float32 for each dimension. One without boundaries is unbounded."""
    low, high = _bounds(space, "observation")
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def observation_space(space: Set) -> spaces.Space:
    """A `Box`, or `Discrete` for a single integer dimension that starts at 0, which is a state's index."""
    box = observation_box(space)
    if _integers(space) == [True] and box.low[0] == 0 and box.is_bounded():
        return spaces.Discrete(int(box.high[0]) + 1)
    return box


def action_space(space: Set) -> spaces.Space:
    """A `Box` for real dimensions, and `Discrete` or `MultiDiscrete`, counting from 0, for integers."""
    low, high = _bounds(space, "action")
    for dim, bounded in zip(space.get_dims(), np.isfinite(low) & np.isfinite(high), strict=True):
        if not bounded:
            raise _unconvertible("action", dim, "has no finite boundaries. Give it p_boundaries=[low, high]")
    integers = _integers(space)
    if not any(integers):
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    if not all(integers):
        dim = space.get_dims()[integers.index(True)]
        raise _unconvertible("action", dim, "is an integer among reals. SB3 needs all of one kind")
    counts = (np.floor(high) - np.ceil(low)).astype(int) + 1
    return spaces.Discrete(int(counts[0])) if len(counts) == 1 else spaces.MultiDiscrete(counts)


def action_offsets(space: Set) -> np.ndarray:
    """What to add to an action of `action_space(space)` to get MLPro's: SB3's choices start at 0."""
    low, _ = _bounds(space, "action")
    return np.where(_integers(space), np.ceil(low), 0.0)


def _integers(space: Set) -> list[bool]:
    return [dim.get_base_set() in _INTEGER_SETS for dim in space.get_dims()]


def _bounds(space: Set, role: str) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(space, Set):
        raise TypeError(f"The {role} space must be an MLPro space, such as MSpace, not {space!r}.")
    if space.get_num_dim() == 0:
        raise ValueError(f"The MLPro {role} space has no dimensions. Add them before building the policy.")
    bounds = []
    for dim in space.get_dims():
        if dim.get_base_set() not in Set.C_NUMERIC_BASE_SETS:
            raise _unconvertible(role, dim, f"has the base set {dim.get_base_set()!r}. Use R, Z or N")
        limits = list(dim.get_boundaries()) or [-np.inf, np.inf]
        if len(limits) != 2 or not limits[0] <= limits[1]:
            raise _unconvertible(role, dim, f"has the boundaries {limits}. Give it [low, high]")
        bounds.append(limits)
    low, high = np.array(bounds, dtype=float).T
    return low, high


def _unconvertible(role: str, dim: Dimension, reason: str) -> ValueError:
    return ValueError(f"Cannot convert the MLPro {role} space: dimension {dim.get_name_short()!r} {reason}.")
