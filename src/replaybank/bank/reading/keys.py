"""Reading only some entries of a `Dict` observation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank.bank.ring import Ring


class Keys:
    """The `stores` of some keys, and `sides` as a `Tree` has it. `name` is that of the argument."""

    is_flat = False

    def __init__(self, ring: Ring, keys: Any, name: str = "keys") -> None:
        self._tree = ring.observation
        space = self._tree.space
        if not isinstance(space, spaces.Dict):
            raise ValueError(f"{name} is for a Dict observation, but this one is {space}. Leave it out.")
        known = list(space.spaces)
        if isinstance(keys, str) or not np.iterable(keys):
            raise ValueError(f"{name} must be a list of some of {known}, not {keys!r}.")
        given = list(keys)
        if unknown := [key for key in given if key not in known]:
            raise ValueError(f"The observation has no key {unknown[0]!r}. Its keys are {known}.")
        self.keys = [key for key in known if key in given]
        self._is_read = [leaf.path[0] in self.keys for leaf in self._tree.leaves]
        self.stores = [store for store, is_read in zip(ring.stores, self._is_read, strict=True) if is_read]

    def sides(self, found: Sequence[Sequence[Any]]) -> list[dict[Any, Any]]:
        """With no stores to say how many there are, it gives two."""
        return [self._join(side) for side in list(zip(*found, strict=True)) or [(), ()]]

    def _join(self, arrays: Sequence[Any]) -> dict[Any, Any]:
        decoded = iter(arrays)
        whole = self._tree.join([next(decoded) if is_read else None for is_read in self._is_read])
        return {key: whole[key] for key in self.keys}
