"""A ring's observations as SB3 has them: an array or a dict of arrays, indexed by row and environment."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from replaybank import _core
from replaybank.device.placement import Placement
from replaybank.schema import lenient
from replaybank.storage.array_view import StoredArray
from replaybank.storage.base import Geometry
from replaybank.storage.observations import ObservationRing

Part = StoredArray  # Pickles from before 0.4 name it so.


def _checked(
    name: str, shape: tuple[int, ...], geometry: Geometry, value: Any, lead: object = None
) -> np.ndarray:
    array = lenient.observation(name, value, (geometry.n_envs, *shape), geometry.dtype)
    return array if shape == geometry.shape else array[:, 0]


class Sb3Observations(Placement):
    """Checks observations on their way in, arranges them on their way out, and owns any device copy."""

    def __init__(self, ring: ObservationRing) -> None:
        super().__init__(ring)
        self._tree = ring.observation
        self.parts = [StoredArray(ring, number) for number in range(len(self._tree.leaves))]
        self._discrete = [n for n, part in enumerate(self.parts) if part.shape != part.geometry.shape]
        self.is_flat = self._tree.is_flat
        self.is_one_array = self._tree.is_flat and not self._discrete
        self.split = self._tree.split

    def forms(self, name: str) -> list[_core.Form]:
        """One for each store. None of them refers to the ring."""
        forms = []
        for part in self.parts:
            geometry = part.geometry
            convert = partial(_checked, name + part.label, part.shape, geometry)
            forms.append(_core.Form(geometry.dtype, geometry.shape, [], [], False, convert))
        return forms

    def check(self, name: str, value: Any) -> list[np.ndarray]:
        """One checked array for each store."""
        given = zip(self.parts, self.split(name, value), strict=True)
        return [_checked(name + part.label, part.shape, part.geometry, array) for part, array in given]

    def arrange(self, batches: Sequence[Any]) -> Any:
        """A batch from each store, as one batch of observations."""
        if self._discrete:
            batches = [batch[:, None] if n in self._discrete else batch for n, batch in enumerate(batches)]
        return self._tree.join(batches)

    def sides(self, found: list[list[Any]]) -> list[Any]:
        """Given each store's arrays for some sides, a batch of observations for each side."""
        return found[0] if self.is_one_array else [self.arrange(side) for side in zip(*found, strict=True)]

    def each(self, function: Callable[[StoredArray], Any]) -> Any:
        """`function`'s result for each part, arranged like an observation."""
        return self._tree.join([function(part) for part in self.parts])
