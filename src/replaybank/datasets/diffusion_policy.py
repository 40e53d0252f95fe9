"""Diffusion Policy's and UMI's zarr stores: flat arrays in `data`, and `meta/episode_ends`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.bank.making import flat
from replaybank.datasets import zarr_store
from replaybank.datasets.arrays import Array, length
from replaybank.datasets.request import NotBytes, Request, whole
from replaybank.schema.tree import leaves, mapped

_ENDS = "meta/episode_ends"
_UMI_POSE = "eef_pos", "eef_rot_axis_angle", "gripper_width"
_CAST_VALUES = 1 << 16  # at a time, so that the check finds them in the cache


def fits(path: Path) -> bool:
    return zarr_store.root_of(path, _ENDS) is not None


class _AsBytes:
    """An image of floats, read as uint8. No value changes, or else it raises `NotBytes`."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.name = array.name
        self.shape = array.shape
        self.chunks = array.chunks
        self.dtype = np.dtype(np.uint8)

    def __getitem__(self, rows: slice) -> np.ndarray:
        floats = self._array[rows]
        images = np.empty(floats.shape, np.uint8)
        source = floats.reshape(-1)
        target = images.reshape(-1)
        with np.errstate(invalid="ignore"):
            for start in range(0, len(source), _CAST_VALUES):
                part = slice(start, start + _CAST_VALUES)
                target[part] = source[part]
                if not np.array_equal(target[part], source[part]):
                    raise NotBytes(self.name)
        return images


def _observed(array: Array, request: Request) -> Any:
    is_image = len(array.shape) == 4 and array.dtype.kind == "f" and 3 in (array.shape[1], array.shape[3])
    keeps_floats = request.has_space or array.name in request.float_images
    return _AsBytes(array) if is_image and not keeps_floats else array


def _umi_action(store: zarr_store.Store, names: dict[str, Any]) -> np.ndarray:
    """UMI stores no action. Its sampler takes each robot's pose and gripper for one."""
    robots = sum(name.endswith("_eef_pos") for name in names)
    wanted = [f"robot{robot}_{part}" for robot in range(robots) for part in _UMI_POSE]
    if not wanted or not names.keys() >= set(wanted):
        raise ValueError(f"Its data has no 'action', only {list(names)}.")
    parts = tuple(store.array(names[name]) for name in wanted)
    return np.column_stack(whole(parts, length(parts[0], wanted[0]), f"as {parts[0].name} has"))


def episodes(path: Path, request: Request) -> Iterator[dict[str, Any]]:
    with zarr_store.Store(path, zarr_store.root_of(path, _ENDS) or "", request) as store:
        names = store.names("data")
        action = mapped(store.array, names.pop("action")) if "action" in names else _umi_action(store, names)
        obs = mapped(lambda name: _observed(store.array(name), request), request.picked(names))
        ends = flat.column(_ENDS, store.array(_ENDS))
        request.expect(len(ends))
        labels = {}  # with an entry for each episode
        for name in leaves(store.names("meta")):
            if name == _ENDS:
                continue
            if (array := store.array(name)).is_numeric and array.shape[:1] == ends.shape:
                labels[name.removeprefix("meta/")] = array[:]
            else:
                request.warn(path, f"{name} is not a number or an array for each episode, and is left out.")
        start = 0
        for episode in flat.episodes(obs, action, episode_ends=ends):
            number = np.searchsorted(ends, start, "right")
            meta = {name: each[number] for name, each in labels.items() if number < len(ends)}
            start += len(episode["reward"])
            yield episode | {"meta": request.meta(path, meta)}
