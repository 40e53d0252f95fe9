"""Tianshou's HDF5 files, and taking over the observations of a buffer that Tianshou saved."""

from collections.abc import Iterator
from typing import Any, NoReturn

import h5py
import numpy as np
from tianshou.data import ReplayBuffer
from tianshou.data.utils.converter import from_hdf5, to_hdf5

from replaybank._files import replacing
from replaybank.adapters.tianshou.observations import Path, exactly, leaves
from replaybank.schema.values import numeric

_GUARD = "opens_with_replaybank"  # an entry of our files
_COPIED_AT_ONCE = 256  # transitions


def _refuse_other_loaders() -> NoReturn:
    raise ValueError(
        "This file holds compressed observations, which Tianshou's own buffers cannot read. Open it with "
        "replaybank.adapters.tianshou.CompressedVectorReplayBuffer.load_hdf5."
    )


class _Guard:
    """Raises when it is unpickled. Tianshou's `load_hdf5` unpickles every entry, and ours skips this one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse_other_loaders, ()


def write_hdf5(path: str, state: dict[str, Any], compression: str | None) -> None:
    with replacing(path) as partial, h5py.File(partial, "w") as file:
        to_hdf5(state | {_GUARD: _Guard()}, file, compression=compression)


def read_hdf5(path: str, device: str | None) -> dict[str, Any]:
    """The state of a `VectorReplayBuffer`, Tianshou's or ours."""
    with h5py.File(path, "r") as file:
        children: Any = from_hdf5(file["buffers"]) if "buffers" in file else []
        kinds = {(type(child), child.maxsize) for child in children}
        if [kind for kind, _ in kinds] != [ReplayBuffer] or "main_buffer" in file:
            raise ValueError(
                f"{path} does not hold a VectorReplayBuffer. Open it with the class that saved it."
            )
        rest = {key: from_hdf5(file[key], device) for key in file if key not in (_GUARD, "buffers")}
        return dict(file.attrs) | rest | {"buffers": children}


class _Plain:
    """One part of the observation, in Tianshou's arrays."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self.shape = arrays[0].shape[1:]
        self.dtype = arrays[0].dtype
        self.sides = len(arrays)

    def read(self, indices: np.ndarray) -> list[np.ndarray]:
        return [exactly("obs_next", array[indices], self.dtype) for array in self._arrays]


def plain_sources(meta: Any, sides: list[str]) -> dict[Path, _Plain]:
    found = [{path: numeric(".".join((key, *path)), x) for path, x in leaves(meta[key])} for key in sides]
    forms = [{path: array.shape for path, array in side.items()} for side in found]
    if forms[:1] != forms[-1:]:
        raise ValueError("obs and obs_next must have the same parts and shapes to be compressed.")
    return {path: _Plain([side[path] for side in found]) for path in (found[0] if found else ())}


def oldest_first(buffer: Any) -> Iterator[np.ndarray]:
    """The indices that are held, a few at a time, in the order that they will be overwritten."""
    lengths = [len(child) for child in buffer.buffers]
    steps_back = np.concatenate([np.arange(-length, 0) for length in lengths])
    ends = np.repeat([child._insertion_idx for child in buffer.buffers], lengths)
    indices = (
        np.repeat(buffer.subbuffer_edges[:-1], lengths) + (ends + steps_back) % buffer.buffers[0].maxsize
    )
    indices = indices[steps_back.argsort(kind="stable")]
    return (indices[start : start + _COPIED_AT_ONCE] for start in range(0, len(indices), _COPIED_AT_ONCE))
