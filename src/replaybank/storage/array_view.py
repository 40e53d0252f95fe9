"""A ring's observations as a read-only array, by row and environment, that decodes what is indexed."""

from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from replaybank import _core
from replaybank.storage.base import OBS
from replaybank.storage.observations import ObservationRing
from replaybank.storage.plain import PlainStore

_READ_ONLY = "Compressed observations cannot be changed in place. Add the transition anew instead."


class StoredArray:
    """One array of a ring's observations."""

    def __init__(self, ring: ObservationRing, number: int) -> None:
        leaf = ring.observation.leaves[number]
        self._ring = ring
        self._number = number
        self.label = leaf.label
        self.geometry = ring.stores[number].geometry
        self.shape = (1,) if isinstance(leaf.space, spaces.Discrete) else leaf.shape  # of one, as it is shown

    @property
    def nbytes(self) -> int:
        with self._ring.lock:
            return self._ring.stores[self._number].memory().total()

    def places(self, rows: np.ndarray, envs: np.ndarray, side: int) -> np.ndarray:
        """A column of places. Hold the ring's lock until they have been fetched."""
        numbers = _core.numbers_at(rows, envs, self.geometry.n_envs, self.geometry.capacity, self._ring.count)
        return self._ring.places_of(numbers)[:, side, None].copy()

    def read(self, rows: np.ndarray, envs: np.ndarray, side: int) -> np.ndarray:
        with self._ring.lock:
            pending = self._ring.stores[self._number].fetch(self.places(rows, envs, side))
        return pending(self._ring.threads)[0]

    def as_array(self, side: int) -> "np.ndarray | ObservationView":
        """One side: the array itself, where there is one."""
        store = self._ring.stores[self._number]
        if not (isinstance(store, PlainStore) and side < len(store.arrays)):
            return ObservationView(self, side)
        with self._ring.lock:
            array = store.lend(self._ring.count)[side]
        n_envs = self.geometry.n_envs
        return array.reshape(self.geometry.capacity // n_envs, n_envs, *self.shape)


def _as_index(index: Any) -> Any:
    if index is None or index is Ellipsis or isinstance(index, slice):
        return index
    return np.asarray(index, np.int64 if isinstance(index, list) and not index else None)


def _axes_taken(index: Any) -> int:
    if index is None or index is Ellipsis:
        return 0
    return index.ndim if isinstance(index, np.ndarray) and index.dtype == bool else 1


class ObservationView(NDArrayOperatorsMixin):
    """Indexes like an array of shape `(rows, n_envs, *obs_shape)`, and decodes only what is asked for.

    When `flat`, the first two axes are one, environment after environment, as in a rollout being read.
    """

    def __init__(self, source: StoredArray, side: int = OBS, flat: bool = False) -> None:
        geometry = source.geometry
        self._source = source
        self._side = side
        self._rows = geometry.capacity // geometry.n_envs
        self._leading = (geometry.capacity,) if flat else (self._rows, geometry.n_envs)
        self.shape = (*self._leading, *source.shape)
        self.dtype = geometry.dtype
        self.ndim = len(self.shape)
        self.size = prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory behind the view. The two sides of a replay buffer share theirs, and count half each."""
        return self._source.nbytes // self._source.geometry.sides

    def flattened(self) -> "ObservationView":
        return ObservationView(self._source, self._side, flat=True)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"ObservationView(shape={self.shape}, dtype={self.dtype})"

    def _read(self, *positions: np.ndarray) -> np.ndarray:
        """The observations at these positions in the leading axes, in their shape."""
        flat = [position.astype(np.int64).ravel() for position in positions]
        slots, envs = flat if len(flat) == 2 else np.divmod(flat[0], self._rows)[::-1]
        return self._source.read(slots, envs, self._side).reshape(*positions[0].shape, *self._source.shape)

    def _positions(self, key: tuple[Any, ...], trailing: tuple[int, ...] = ()) -> list[np.ndarray]:
        """For each leading axis, the position along it of everything that `key` selects."""
        shape = self._leading + trailing
        ranges = np.indices(shape, sparse=True)[: len(self._leading)]
        return [np.asarray(np.broadcast_to(positions, shape)[key]) for positions in ranges]

    def _integer_positions(self, key: tuple[Any, ...]) -> list[np.ndarray]:
        """The same for a key of integers alone, in a time that does not depend on the size of the ring."""
        if len(key) < len(self._leading):
            key = (key[0][..., None], np.arange(self._leading[-1]))
        for index, length in zip(key, self._leading, strict=True):
            if index.size and not -length <= index.min() <= index.max() < length:
                raise IndexError(f"An index is out of bounds for an axis of size {length}.")
        return [
            index % np.int64(n) for index, n in zip(np.broadcast_arrays(*key), self._leading, strict=True)
        ]

    def __getitem__(self, key: Any) -> np.ndarray:
        key = tuple(map(_as_index, np.index_exp[key]))
        spare = self.ndim - sum(map(_axes_taken, key))
        if spare < 0:
            raise IndexError(f"Too many indices for {self.ndim} axes.")
        dots = next((i for i, index in enumerate(key) if index is Ellipsis), len(key))
        whole = key[:dots] + (slice(None),) * spare + key[dots + 1 :] if dots < len(key) else key
        cut = sum(taken <= len(self._leading) for taken in accumulate(map(_axes_taken, whole)))
        head = whole[:cut]
        tail = whole[cut:]

        if not any(isinstance(index, np.ndarray) for index in tail):
            integers = head and all(
                isinstance(index, np.ndarray) and index.dtype.kind in "iu" for index in head
            )
            positions = self._integer_positions(head) if integers else self._positions(head)
            return self._read(*positions)[(slice(None),) * positions[0].ndim + tail]
        # NumPy mixes an index into the observation with the leading ones, so find each element on its own.
        obs_shape = self._source.shape
        numbers = np.ravel_multi_index(self._positions(key, obs_shape), self._leading)
        elements = np.broadcast_to(np.arange(prod(obs_shape)).reshape(obs_shape), self.shape)[key]
        needed, which = np.unique(numbers, return_inverse=True)
        observations = self._read(*np.unravel_index(needed, self._leading))
        return observations.reshape(len(needed), prod(obs_shape))[which.reshape(np.shape(numbers)), elements]

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(_READ_ONLY)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Compressed observations cannot be viewed as an array without a copy.")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = inputs[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(x, ObservationView) for x in written):
            raise TypeError(_READ_ONLY)
        options = {name: _decoded(x) for name, x in kwargs.items()}
        return getattr(ufunc, method)(*map(_decoded, inputs), **options)


def _decoded(value: Any) -> Any:
    return value[:] if isinstance(value, ObservationView) else value
