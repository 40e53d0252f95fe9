"""A ring's observations as SB3 has them: an array or a dict of arrays, indexed by row and environment."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from replaybank import _core
from replaybank.bank.ring import Ring
from replaybank.buffers import checks
from replaybank.buffers.frame_ring import FrameRing
from replaybank.buffers.rows import shared_places
from replaybank.buffers.view import ObservationView
from replaybank.device import opening
from replaybank.device.torch_backend import find_device
from replaybank.storage.base import NOWHERE, Geometry
from replaybank.storage.outlet import Outlet
from replaybank.storage.plain import PlainStore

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


class Part:
    """One array of the observations. It is the source of an `ObservationView`."""

    def __init__(self, ring: Ring | FrameRing, number: int) -> None:
        leaf = ring.observation.leaves[number]
        self._ring, self._number, self.label = ring, number, leaf.label
        self.geometry = ring.stores[number].geometry
        self.shape = (1,) if isinstance(leaf.space, spaces.Discrete) else leaf.shape

    @property
    def nbytes(self) -> int:
        with self._ring.lock:
            return self._ring.stores[self._number].memory().total()

    def places(self, rows: np.ndarray, envs: np.ndarray, side: int) -> np.ndarray:
        """A column of places. Hold the ring's lock until they have been fetched."""
        ring, geometry = self._ring, self.geometry
        numbers = _core.numbers_at(rows, envs, geometry.n_envs, geometry.capacity, ring.count)
        if isinstance(ring, Ring) and ring.schema.one_array:
            return shared_places(ring, numbers)[:, side, None].copy()
        return np.maximum(2 * numbers + side, NOWHERE)[:, None]

    def read(self, rows: np.ndarray, envs: np.ndarray, side: int) -> np.ndarray:
        with self._ring.lock:
            pending = self._ring.stores[self._number].fetch(self.places(rows, envs, side))
        return pending(self._ring.threads)[0]

    def as_array(self, side: int) -> np.ndarray | ObservationView:
        """One side as SB3's array: the array itself where there is one."""
        store, geometry = self._ring.stores[self._number], self.geometry
        if not (isinstance(store, PlainStore) and side < len(store.arrays)):
            return ObservationView(self, side)
        store.is_lent = True
        return store.arrays[side].reshape(geometry.capacity // geometry.n_envs, geometry.n_envs, *self.shape)


def _checked(
    name: str, shape: tuple[int, ...], geometry: Geometry, value: Any, lead: object = None
) -> np.ndarray:
    array = checks.observation(name, value, (geometry.n_envs, *shape), geometry.dtype)
    return array if shape == geometry.shape else array[:, 0]


class Observations:
    """Checks observations on their way in, arranges them on their way out, and owns any device copy."""

    def __init__(self, ring: Ring | FrameRing) -> None:
        self._ring, self._tree = ring, ring.observation
        self.parts = [Part(ring, number) for number in range(len(self._tree.leaves))]
        self._discrete = [n for n, part in enumerate(self.parts) if part.shape != part.geometry.shape]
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

    def each(self, function: Callable[[Part], Any]) -> Any:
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
