"""Compressed observations, and the objects that take the place of Tianshou's arrays of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from tianshou.data import Batch

from replaybank.bank.indexed import Indexed
from replaybank.schema.values import cast, numeric

SIDES = ("obs", "obs_next")
Path = tuple[str, ...]  # the keys that lead to an array in a nested Batch


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Batch):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def arranged(parts: dict[Path, Any]) -> Any:
    """The reverse of `leaves`."""
    if () in parts:
        return parts[()]
    whole: Any = Batch()
    for (*branches, leaf), value in parts.items():
        branch = whole
        for key in branches:
            branch = vars(branch).setdefault(key, Batch())
        vars(branch)[leaf] = value
    return whole


def without_observations(meta: Any) -> Any:
    return Batch({key: value for key, value in meta.items() if key not in SIDES})


def exactly(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return cast(name, array, dtype, "the first observation that was added", whole_floats=False)


class Part:
    """One array of the observation. Tianshou's index is `sub-buffer * rows + position`."""

    def __init__(
        self, rows: int, n_buffers: int, shape: tuple[int, ...], dtype: np.dtype, sides: int
    ) -> None:
        self._rows = rows
        self.stored = Indexed(rows * n_buffers, shape, dtype, sides, n_buffers)
        # Tianshou's trainer looks for NaNs after every collection, which must not decode the whole buffer.
        self.has_nan = np.zeros(self.stored.size * (dtype.kind == "f"), bool)

    def write(self, indices: np.ndarray, sides: Sequence[np.ndarray]) -> None:
        self.stored.write(indices, indices // self._rows, sides)
        if len(self.has_nan) and len(indices):
            nans = [np.isnan(side).reshape(len(indices), -1).any(axis=1) for side in sides]
            self.has_nan[indices] = nans[0] | nans[-1]

    def clear(self) -> None:
        self.stored.clear()
        self.has_nan[:] = False

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes + self.has_nan.nbytes


class Column(NDArrayOperatorsMixin):
    """One side of a part, over a range of indices. It indexes like an array, and decodes only what is asked.

    Tianshou's code reads `_meta.obs` directly in places, and tests it with `isinstance(..., np.ndarray)`.
    `__class__` passes that test. A real subclass would not do: NumPy would read its memory, not `__array__`.
    """

    def __init__(self, part: Part, side: int, indices: np.ndarray) -> None:
        self._part = part
        self._side = side
        self._indices = indices
        self.shape = (len(indices), *part.stored.shape)
        self.dtype = part.stored.dtype
        self.ndim = len(self.shape)
        self.size = prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Column, (self._part, self._side, self._indices)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<compressed {self.dtype} array of shape {self.shape}>"

    def _split(self, key: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        """The indices to decode, and the key that then gives what `key` asks for."""
        first: Any
        first, *rest = np.index_exp[key] or (Ellipsis,)
        is_plain = first is not Ellipsis and first is not None and (np.ndim(first) < 2 or not rest)
        if not is_plain or not all(isinstance(each, int | slice) for each in rest):
            return self._indices, np.index_exp[key]  # NumPy mixes such indices with the first
        if np.ndim(first) > 1 and np.asarray(first).dtype == bool:
            return self._indices, (first,)
        indices = np.asarray(self._indices[first])
        return indices, (slice(None),) * indices.ndim + tuple(rest)

    def __getitem__(self, key: Any) -> Any:
        indices, rest = self._split(key)
        return self._part.stored.read(indices, self._side)[0][rest]

    def __setitem__(self, key: Any, value: Any) -> None:
        indices, rest = self._split(key)
        name = SIDES[self._side]
        sides = self._part.stored.read(indices)
        array = numeric(name, value)
        sides[self._side][rest] = exactly(name, array, self.dtype)
        self._part.write(indices.ravel(), [side.reshape(indices.size, *self.shape[1:]) for side in sides])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _read_only(self) -> np.ndarray:
        array = self[:]
        array.flags.writeable = False  # a change to this copy would be lost
        return array

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(type(each) is Column for each in (*options.get("out", ()), *inputs[: method == "at"])):
            raise TypeError("Compressed observations cannot be changed in place. Assign to obs[indices].")
        return getattr(ufunc, method)(*(x[:] if type(x) is Column else x for x in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"Compressed observations have no attribute {name!r}.")
        return getattr(self._read_only(), name)
