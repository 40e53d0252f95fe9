"""A Gymnasium space, perhaps nested, as a flat list of arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.schema import values
from replaybank.schema.remote import Remote

MAX_ELEMENTS = 1 << 25  # in a whole space
MAX_NESTING = 16
_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class Leaf:
    """One array of a space. Its `path` is the keys and positions that lead to it.

    The values of a discrete space must lie in its range. A Box's bounds are not checked, since many
    environments exceed theirs, and agents store actions that the environment clips.
    """

    def __init__(self, space: spaces.Space, path: tuple[Any, ...], owner: str) -> None:
        self.space = space
        self.path = path
        self._owner = owner
        self.shape = tuple(map(int, space.shape or ()))
        self.dtype = np.dtype(np.dtype(space.dtype).type)  # in this machine's byte order
        self.label = "".join(f"[{key!r}]" for key in path)
        self.range: tuple[Any, Any] | None = None
        if isinstance(space, spaces.Discrete):
            self.range = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            self.range = space.start, space.start + (space.nvec - 1)
        elif isinstance(space, spaces.MultiBinary):
            self.range = 0, 1
        self.takes_whole_floats = self.range is not None or len(self.shape) < 2  # see `values.cast`

    @property
    def narrowest(self) -> np.dtype:
        """The smallest dtype that holds every value of the space."""
        if self.range is None or not prod(self.shape):
            return self.dtype
        low = int(np.min(self.range[0]))
        high = int(np.max(self.range[1]))
        kinds = [np.iinfo(code) for code in "BbHhIi" if np.dtype(code).itemsize < self.dtype.itemsize]
        return next(
            (np.dtype(kind.dtype) for kind in kinds if kind.min <= low and high <= kind.max), self.dtype
        )

    def check(
        self, name: str, value: Any, lead: tuple[int, ...], only: np.ndarray | None = None
    ) -> np.ndarray:
        """`value`, of shape `lead + shape`, in this dtype and with `lead` as a single axis.

        With a mask `only`, the other entries are left out and may be outside the range, as a closing step's
        are.
        """
        shape = lead + self.shape
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != self.dtype:
            if isinstance(value, Remote) and value.shape == shape:
                return value.copy()  # type: ignore[return-value]
            value = values.numeric(name + self.label, value)
            if value.shape != shape:
                raise ValueError(self._wrong_shape(name + self.label, value.shape, lead))
            value = values.cast(name + self.label, value, self.dtype, self._owner, self.takes_whole_floats)
        if len(lead) != 1:
            value = value.reshape(prod(lead), *self.shape) if lead else value[None]
        if only is not None and not only.all():
            value = value[only]
        if self.range is not None and value.size and not self._in_range(value, *self.range):
            raise ValueError(
                f"{name}{self.label} holds a value outside {self.space}: "
                f"{np.array2string(value, threshold=16)}. "
                "Fix the space or the value."
            )
        return value

    @staticmethod
    def _in_range(array: np.ndarray, low: Any, high: Any) -> bool:
        if type(low) is not int:
            return bool(((array >= low) & (array <= high)).all())
        least, greatest = values.extremes(array)
        return low <= least and greatest <= high

    def _wrong_shape(self, name: str, found: tuple[int, ...], lead: tuple[int, ...]) -> str:
        message = f"{name} has shape {found}, but needs {lead + self.shape}: "
        if lead:
            return message + f"{lead}, then the shape of {self._owner}. Pass one value for each."
        hint = " For a vector of environments, build the bank with n_envs." * (found[1:] == self.shape)
        return message + f"the shape of {self._owner}. Fix the space or reshape the value.{hint}"


def _leaves(space: Any, path: tuple[Any, ...], owner: str) -> Iterator[Leaf]:
    if len(path) > MAX_NESTING:
        raise ValueError(f"Cannot store {owner}: it is nested more than {MAX_NESTING} deep.")
    if isinstance(space, _ARRAYS):
        yield Leaf(space, path, owner)
    elif isinstance(space, spaces.Tuple):
        for position, inner in enumerate(space.spaces):
            yield from _leaves(inner, (*path, position), owner)
    elif isinstance(space, spaces.Dict) and all(type(key) in (str, int) for key in space.spaces):
        for key, inner in space.spaces.items():
            yield from _leaves(inner, (*path, key), owner)
    elif type(space).__module__.partition(".")[0] == "gym":
        raise ValueError(
            f"Cannot store {owner}: its {type(space).__name__} is from the old gym package. Build it from "
            "gymnasium.spaces, or wrap the environment with shimmy's GymV21CompatibilityV0."
        )
    else:
        raise ValueError(
            f"Cannot store {owner}, which holds {space!r}. Use Gymnasium's Box, Discrete, MultiDiscrete or "
            "MultiBinary, or a Tuple or a Dict with string keys of them."
        )


def _split(space: spaces.Space, name: str, value: Any) -> Iterator[Any]:
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or set(value.keys()) != set(space.spaces):
            found = f"has the keys {list(value.keys())}" if isinstance(value, Mapping) else "is not a dict"
            raise ValueError(
                f"{name} {found}, but its space has the keys {list(space.spaces)}. Fix one of them."
            )
        for key, inner in space.spaces.items():
            yield from _split(inner, f"{name}[{key!r}]", value[key])
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space.spaces):
            raise ValueError(f"{name} must be a tuple of {len(space.spaces)} values, as its space is.")
        for position, inner in enumerate(space.spaces):
            yield from _split(inner, f"{name}[{position}]", value[position])
    else:
        yield value


def _joined(space: spaces.Space, parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _joined(inner, parts) for key, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([_joined(inner, parts) for inner in space.spaces])
    return next(parts)


def mapped(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """The same nesting of dicts and tuples, with `function` applied to each array, or each set of them."""
    if isinstance(first, dict):
        return {key: mapped(function, each, *(other[key] for other in others)) for key, each in first.items()}
    if isinstance(first, tuple):
        parts = [mapped(function, *each) for each in zip(first, *others, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return function(first, *others)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, batch)
    return found


class Tree:
    """Checks values of a space and splits them into their arrays, and puts arrays together again.

    :param owner: what errors call the space, such as "the action space"
    """

    def __init__(self, space: spaces.Space, owner: str) -> None:
        self.space = space
        self.leaves = list(_leaves(space, (), owner))
        self.is_flat = isinstance(space, _ARRAYS)
        self.elements = sum(prod(leaf.shape) for leaf in self.leaves)
        self.nbytes = sum(prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)
        if self.elements > MAX_ELEMENTS:
            raise ValueError(
                f"Cannot store {owner}: it has {self.elements:,} elements, over {MAX_ELEMENTS:,}."
            )

    def split(self, name: str, value: Any) -> list[Any]:
        """The part of `value` for each leaf."""
        return [value] if self.is_flat else list(_split(self.space, name, value))

    def check(self, name: str, value: Any, lead: tuple[int, ...]) -> list[np.ndarray]:
        """`Leaf.check` for each leaf."""
        if self.is_flat:
            return [self.leaves[0].check(name, value, lead)]
        parts = zip(self.leaves, self.split(name, value), strict=True)
        return [leaf.check(name, part, lead) for leaf, part in parts]

    def sides(self, found: Sequence[Sequence[Any]]) -> Sequence[Any]:
        """Given each leaf's arrays for some sides, the observations of each side."""
        return found[0] if self.is_flat else [self.join(side) for side in zip(*found, strict=True)]

    def join(self, parts: Sequence[Any]) -> Any:
        return parts[0] if self.is_flat else _joined(self.space, iter(parts))


def observation_tree(space: Any) -> Tree:
    tree = Tree(space, "the observation space")
    if not tree.elements:
        raise ValueError(f"An observation must have 1 to {MAX_ELEMENTS:,} elements, but {space} has none.")
    return tree
