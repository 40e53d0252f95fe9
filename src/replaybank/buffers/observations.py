"""A ring's observations as SB3 has them: an array or a dict of arrays, indexed by row and environment."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from replaybank import _core
from replaybank.device import opening
from replaybank.device.torch_backend import find_device
from replaybank.schema import lenient
from replaybank.storage.array_view import StoredArray
from replaybank.storage.base import Geometry
from replaybank.storage.observations import ObservationRing
from replaybank.storage.outlet import Outlet

Part = StoredArray  # Pickles from before 0.4 name it so.
_LEAVES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def refuse_other_spaces(space: spaces.Space) -> None:
    for leaf in space.spaces.values() if isinstance(space, spaces.Dict) else [space]:
        if not isinstance(leaf, _LEAVES):
            raise ValueError(
                f"Cannot store observations of {leaf}. Use a Box, Discrete, MultiDiscrete or MultiBinary "
                "space, or one Dict of them; gymnasium's FlattenObservation makes a Box of most others."
            )


def leaves_observations(env: VecNormalize | None) -> bool:
    """Whether `env` passes observations on as they are. If not, only NumPy's arithmetic gives SB3's bits."""
    return env is None or (type(env) is VecNormalize and not env.norm_obs)


def _checked(
    name: str, shape: tuple[int, ...], geometry: Geometry, value: Any, lead: object = None
) -> np.ndarray:
    array = lenient.observation(name, value, (geometry.n_envs, *shape), geometry.dtype)
    return array if shape == geometry.shape else array[:, 0]


class Sb3Observations:
    """Checks observations on their way in, arranges them on their way out, and owns any device copy."""

    def __init__(self, ring: ObservationRing) -> None:
        self._ring = ring
        self._tree = ring.observation
        self.parts = [StoredArray(ring, number) for number in range(len(self._tree.leaves))]
        self._discrete = [n for n, part in enumerate(self.parts) if part.shape != part.geometry.shape]
        self.is_flat = self._tree.is_flat
        self.is_one_array = self._tree.is_flat and not self._discrete
        self.outlet: Outlet | None = None  # that of `storage_device`

    def forms(self, name: str) -> list[_core.Form]:
        """One for each store. None of them refers to the ring."""
        forms = []
        for part in self.parts:
            geometry = part.geometry
            convert = partial(_checked, name + part.label, part.shape, geometry)
            forms.append(_core.Form(geometry.dtype, geometry.shape, [], [], False, convert))
        return forms

    def split(self, name: str, value: Any) -> list[Any]:
        return self._tree.split(name, value)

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

    @property
    def device(self) -> th.device | None:
        return None if self.outlet is None else self.outlet.device

    def _use(self, outlet: Outlet | None) -> None:
        self.outlet = outlet
        if outlet is not None:
            outlet.serve(self._ring.stores)

    def place(self, device: th.device | str | None) -> None:
        """Keep a copy on `device` from now on, or none."""
        if device is None:
            self._use(None)
            return
        try:
            device = find_device(device)
        except ValueError as error:
            raise ValueError(
                f"{error} To load a model that was saved with this storage_device, replace its buffer's "
                'arguments: custom_objects={"replay_buffer_kwargs": {}}, or "rollout_buffer_kwargs".'
            ) from None
        try:
            self._use(opening.open_outlet(device))
        except ModuleNotFoundError as error:
            self._use(opening.copying_instead(device, error))

    def place_again(self, device: str | None) -> None:
        """After unpickling, perhaps on another machine."""
        self._use(None if device is None else opening.open_again(device))

    def device_memory(self) -> dict[str, int]:
        return {} if self.outlet is None else {"device copy": self.outlet.nbytes}
