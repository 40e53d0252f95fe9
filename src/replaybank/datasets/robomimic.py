"""robomimic's HDF5 files, with a group `data/demo_N` for each episode. MimicGen and LIBERO write them too."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.bank.bookkeeping import metas
from replaybank.bank.making import flat
from replaybank.datasets import hdf5
from replaybank.datasets.arrays import length
from replaybank.datasets.request import Request, as_fields, required, whole
from replaybank.schema.tree import mapped


def fits(path: Path) -> bool:
    return "data" in hdf5.top_names(path)


def _splits(file: Any) -> dict[str, set[str]]:
    masks = hdf5.group(hdf5.child(file, "mask")) if "mask" in file else {}
    return {name: set(metas.as_json(np.ravel(hdf5.value(demos)))) for name, demos in masks.items()}


def _after_each_action(episode: dict[str, Any]) -> dict[str, Any]:
    """LIBERO stores what an action led to. So row t's observation goes with row t + 1's action."""
    steps = {key: part for key, part in episode.items() if key not in ("obs", "terminated", "truncated")}
    del steps["has_final_obs"]
    first_row = mapped(lambda array: array[0], steps)
    return episode | flat.rows_of(steps, 1, None) | {"has_final_obs": True, "meta": {"first_row": first_row}}


def _demo(
    path: Path, name: str, arrays: dict[str, Any], is_libero: bool, request: Request
) -> Iterator[dict[str, Any]]:
    # robosuite's own recordings have only the simulator's states.
    obs = (
        arrays.pop("states") if "obs" not in arrays and "states" in arrays else required(arrays, "obs", name)
    )
    action = required(arrays, "actions", name)
    next_obs = request.picked(arrays.pop("next_obs")) if "next_obs" in arrays else None
    reward = arrays.pop("rewards", None)
    constants = hdf5.constants(arrays)
    steps = length(action, f"{name}/actions")
    terminated = np.zeros(steps, bool)
    if steps <= is_libero:
        request.warn(path, f"{name} has no steps, and is left out.")
        return
    dones = arrays.pop("dones", None)
    fields = whole(arrays, steps, "one for each action")
    if dones is not None:
        fields["dones"] = flat.flags("dones", dones, steps)
        terminated[-1] = fields["dones"][-1]
    for episode in flat.episodes(
        request.picked(obs),
        action,
        reward,
        next_obs=next_obs,
        terminated=terminated,
        fields=as_fields(fields),
    ):
        yield episode | {"meta": constants}


def episodes(path: Path, request: Request) -> Iterator[dict[str, Any]]:
    with hdf5.opened(path) as file:
        data = hdf5.child(file, "data")
        if hasattr(data, "shape"):
            raise ValueError("Its data is an array, but must be a group that holds demo_0 and so on.")
        common = hdf5.attributes(data)
        splits = _splits(file)
        if others := sorted(set(file) - {"data", "mask"}):
            request.warn(path, f"{others} are not part of an episode, and are left out.")
        for name in hdf5.numbered(data, "demo", path, request):
            demo = hdf5.child(data, name)
            arrays = hdf5.group(demo)
            is_libero = "problem_info" in common and "obs" in arrays and "next_obs" not in arrays
            own: dict[str, Any] = {
                "name": name,
                "splits": [split for split in splits if name in splits[split]],
            }
            own |= hdf5.attributes(demo) | {"dataset": common}
            for episode in _demo(path, f"data/{name}", arrays, is_libero, request):
                meta = own | episode.pop("meta")
                if is_libero:
                    episode = _after_each_action(episode)
                yield episode | {"meta": request.meta(path, meta | episode.get("meta", {}))}
