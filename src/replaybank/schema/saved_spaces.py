"""Gymnasium spaces as saved state, which does not depend on Gymnasium's own attributes."""

from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank import _saved
from replaybank.schema.tree import MAX_ELEMENTS, MAX_NESTING, Tree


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
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [*map(space_state, space.spaces)]}
    shape = {"shape": [int(length) for length in space.shape or ()]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": _squeezed(space.low), "high": _squeezed(space.high)} | shape
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": np.array([space.n]), "start": np.array([space.start])} | shape
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "n": space.nvec.ravel(), "start": space.start.ravel()} | shape
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", "is_list": isinstance(space.n, tuple)} | shape


def _shape(state: _saved.State) -> tuple[int, ...]:
    shape = _saved.field(state, "shape", list)
    valid = len(shape) <= 16 and all(type(length) is int and 0 <= length <= MAX_ELEMENTS for length in shape)
    _saved.expect(valid, "a space's shape is not valid")
    return tuple(shape)


def _leaf(state: _saved.State) -> spaces.Space:
    kind = _saved.field(state, "type", str)
    shape = _shape(state)
    _saved.expect(kind in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"), f"{kind!r} is not a space")
    names = {"Box": ("low", "high"), "MultiBinary": ()}.get(kind, ("n", "start"))
    saved = [_saved.field(state, name, np.ndarray) for name in names]
    try:
        if kind == "MultiBinary":
            return spaces.MultiBinary(shape[0] if len(shape) == 1 and not state.get("is_list") else shape)
        a, b = (np.broadcast_to(array, prod(shape)).reshape(shape) for array in saved)
        if kind == "Box":
            return spaces.Box(a, b, shape, a.dtype.type)
        if kind == "Discrete":
            # Older releases of Gymnasium take no dtype here.
            options: dict[str, Any] = {} if a.dtype == np.int64 else {"dtype": a.dtype.type}
            return spaces.Discrete(a.item(), start=b.item(), **options)
        return spaces.MultiDiscrete(a, a.dtype.type, start=b)
    except (AssertionError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"The saved data is damaged: its {kind} space is not valid ({error}).") from error


def _children(state: _saved.State) -> list[_saved.State] | None:
    is_container = _saved.field(state, "type", str) in ("Dict", "Tuple")
    return _saved.field(state, "spaces", list) if is_container else None


def _elements(state: _saved.State, depth: int = 0) -> int:
    _saved.expect(depth <= MAX_NESTING, "a space is nested too deeply")
    children = _children(state)
    return prod(_shape(state)) if children is None else sum(_elements(each, depth + 1) for each in children)


def _built(state: _saved.State) -> spaces.Space:
    children = _children(state)
    if children is None:
        return _leaf(state)
    if state["type"] == "Tuple":
        return spaces.Tuple([_built(child) for child in children])
    keys = _saved.field(state, "keys", list)
    valid = all(type(key) in (str, int) for key in keys) and len(set(keys)) == len(keys) == len(children)
    _saved.expect(valid, "a Dict space's keys are not valid")
    return spaces.Dict([(key, _built(child)) for key, child in zip(keys, children, strict=True)])


def space_from_state(state: _saved.State) -> spaces.Space:
    elements = _elements(state)
    _saved.expect(
        elements <= MAX_ELEMENTS, f"a space has {elements:,} elements; the limit is {MAX_ELEMENTS:,}"
    )
    return _built(state)


def in_native_order(space: spaces.Space, owner: str) -> spaces.Space:
    """The same space, with dtypes in this machine's byte order, as all stored values are."""
    if all(np.dtype(leaf.space.dtype).isnative for leaf in Tree(space, owner).leaves):
        return space
    return space_from_state(space_state(space))
