"""ManiSkill's HDF5 files, with a group `traj_N` for each episode, and a JSON file of the same name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.bank.making import flat
from replaybank.datasets import hdf5
from replaybank.datasets.arrays import length, naming
from replaybank.datasets.request import Request, as_fields, before_and_after, required, whole

_FLAGS = "terminated", "truncated", "success", "fail"


def fits(path: Path) -> bool:
    return any(name.startswith("traj_") for name in hdf5.top_names(path))


def _descriptions(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the JSON file says of the whole data set, and of each episode."""
    if not (beside := path.with_suffix(".json")).is_file():
        return {}, {}
    with naming(beside.name):
        common = json.loads(beside.read_bytes())
        return common, {f"traj_{each['episode_id']}": dict(each) for each in common.pop("episodes")}


def _episode(name: str, arrays: dict[str, Any], steps: int, request: Request) -> dict[str, Any]:
    per_obs = f"one more than {name}/actions"
    # The demonstrations that ManiSkill publishes have only the simulator's states.
    source = "env_states" if "obs" not in arrays and "env_states" in arrays else "obs"
    obs = whole(request.picked(required(arrays, source, name)), steps + 1, per_obs)
    states = {"env_states": arrays.pop("env_states")} if "env_states" in arrays else {}
    flags = {key: flat.flags(key, arrays.pop(key), steps) for key in _FLAGS if key in arrays}
    reward = flat.column("rewards", arrays.pop("rewards"), steps) if "rewards" in arrays else np.zeros(steps)
    constants = hdf5.constants(arrays)
    others = whole(arrays, steps, "one for each action")
    return {
        "obs": obs,
        "action": others.pop("actions"),
        "reward": reward,
        "terminated": "terminated" in flags and flags["terminated"][-1],
        "truncated": "truncated" in flags and flags["truncated"][-1],
        "meta": constants,
        **as_fields(others | flags | before_and_after(whole(states, steps + 1, per_obs))),
    }


def episodes(path: Path, request: Request) -> Iterator[dict[str, Any]]:
    common, described = _descriptions(path)
    with hdf5.opened(path) as file:
        names = hdf5.numbered(file, "traj", path, request)
        for name in names:
            trajectory = hdf5.child(file, name)
            arrays = hdf5.group(trajectory)
            if not (steps := length(required(dict(arrays), "actions", name), f"{name}/actions")):
                request.warn(path, f"{name} has no steps, and is left out.")
                continue
            episode = _episode(name, arrays, steps, request)
            meta = {"name": name, **described.get(name, {}), **hdf5.attributes(trajectory), **episode["meta"]}
            yield episode | {"meta": request.meta(path, meta | {"dataset": common})}
