"""Values with the shapes and dtypes of traced ones, on which a bank's checks can run while JAX traces.

A mistake that is found then is a plain error at the line that made it. Later it would stop a running program.
"""

from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from replaybank.adapters.jax import host
from replaybank.schema.tree import Tree


def zeros(value: Any) -> Any:
    """Zeros for each traced array in it, and a copy of each that is known."""

    def stand_in(part: Any) -> Any:
        if host.is_traced(part):
            return np.zeros(part.shape, part.dtype)
        return np.array(part) if isinstance(part, np.ndarray | jax.Array) else part

    return jax.tree.map(stand_in, value)


def in_space(space: spaces.Space, name: str, value: Any) -> Any:
    """The same, but where a discrete space may not hold zero, its least value."""
    tree = Tree(space, name)
    parts = []
    for leaf, given in zip(tree.leaves, tree.split(name, value), strict=True):
        part = zeros(given)
        is_unknown = any(map(host.is_traced, jax.tree.leaves(given)))
        shape = np.shape(part)
        if leaf.range and is_unknown and shape[len(shape) - len(leaf.shape) :] == leaf.shape:
            part = np.full(shape, leaf.range[0], leaf.dtype)
        parts.append(part)
    return tree.join(parts)


def keywords(bank: Any, given: dict[str, Any]) -> dict[str, Any]:
    """For fields, and for keywords such as `priority`."""
    fields = bank.fields
    return {
        name: in_space(fields[name], name, x) if name in fields else zeros(x) for name, x in given.items()
    }
