"""Gymnasium spaces as saved state, which does not depend on Gymnasium's own attributes."""

from math import prod

import numpy as np
from gymnasium import spaces

from replaybank import _saved

MAX_ELEMENTS = 1 << 25  # in a whole space


def _squeezed(array: np.ndarray) -> np.ndarray:
    """One value, where all are the same."""
    values = np.unique(array)
    return values if len(values) == 1 else array.reshape(-1)


def space_state(space: spaces.Space) -> _saved.State:
    if isinstance(space, spaces.Dict):
        return {
            "type": "Dict",
            "keys": list(space.spaces),
            "spaces": [*map(space_state, space.spaces.values())],
        }
    shape = {"shape": [int(length) for length in space.shape or ()]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": _squeezed(space.low), "high": _squeezed(space.high)} | shape
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": np.array([space.n]), "start": np.array([space.start])} | shape
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "n": space.nvec.ravel(), "start": space.start.ravel()} | shape
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary"} | shape


def _shape(state: _saved.State) -> tuple[int, ...]:
    shape = _saved.field(state, "shape", list)
    valid = len(shape) <= 16 and all(type(length) is int and 0 <= length <= MAX_ELEMENTS for length in shape)
    _saved.expect(valid, "a space's shape is not valid")
    return tuple(shape)


def _leaf(state: _saved.State) -> spaces.Space:
    kind, shape = _saved.field(state, "type", str), _shape(state)
    _saved.expect(kind in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"), f"{kind!r} is not a space")
    names = {"Box": ("low", "high"), "MultiBinary": ()}.get(kind, ("n", "start"))
    saved = [_saved.field(state, name, np.ndarray) for name in names]
    try:
        if kind == "MultiBinary":
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        a, b = (np.broadcast_to(array, prod(shape)).reshape(shape) for array in saved)
        if kind == "Box":
            return spaces.Box(a, b, shape, a.dtype.type)
        if kind == "Discrete":
            return spaces.Discrete(a.item(), start=b.item(), dtype=a.dtype.type)
        return spaces.MultiDiscrete(a, a.dtype.type, start=b)
    except (AssertionError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"The saved buffer is damaged: its {kind} space is not valid ({error}).") from error


def space_from_state(state: _saved.State) -> spaces.Space:
    is_dict = _saved.field(state, "type", str) == "Dict"
    leaves = _saved.field(state, "spaces", list) if is_dict else [state]
    elements = sum(prod(_shape(leaf)) for leaf in leaves)
    _saved.expect(
        elements <= MAX_ELEMENTS, f"a space has {elements:,} elements; the limit is {MAX_ELEMENTS:,}"
    )
    if not is_dict:
        return _leaf(state)
    keys = _saved.field(state, "keys", list)
    valid = all(type(key) in (str, int) for key in keys) and 0 < len(set(keys)) == len(keys) == len(leaves)
    _saved.expect(valid, "a Dict space's keys are not valid")
    return spaces.Dict([(key, _leaf(leaf)) for key, leaf in zip(keys, leaves, strict=True)])
