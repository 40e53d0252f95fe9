"""D4RL's HDF5 files: flat arrays, in which `terminals` and `timeouts` both end episodes."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.bank.making import flat
from replaybank.datasets import hdf5
from replaybank.datasets.arrays import length
from replaybank.datasets.request import Request, as_fields, required


def fits(path: Path) -> bool:
    return {"observations", "actions"} <= set(hdf5.top_names(path))


def _timeouts(terminated: np.ndarray, limit: int) -> np.ndarray:
    timeouts = np.zeros_like(terminated)
    for start, stop in pairwise([0, *(np.flatnonzero(terminated) + 1).tolist(), len(terminated)]):
        timeouts[start + limit - 1 : stop : limit] = True
    return timeouts


def episodes(path: Path, request: Request) -> Iterator[dict[str, Any]]:
    with hdf5.opened(path) as file:
        # `virtual` holds only views of the other arrays.
        arrays = {name: hdf5.tree(hdf5.child(file, name)) for name in file if name != "virtual"}
        obs = request.picked(required(arrays, "observations", "It"))
        next_obs = request.picked(arrays.pop("next_observations")) if "next_observations" in arrays else None
        action = required(arrays, "actions", "It")
        reward = arrays.pop("rewards", None)
        rows = length(obs, "observations")
        terminated = flat.flags("terminals", arrays.pop("terminals", None), rows)
        if "timeouts" not in arrays and next_obs is None and request.time_limit is None:
            request.warn(
                path,
                "it has no timeouts, so only terminals end its episodes. If its environment has a time "
                "limit, pass that as time_limit.",
            )
        if "timeouts" in arrays or request.time_limit is None:
            truncated = flat.flags("timeouts", arrays.pop("timeouts", None), rows)
        else:
            truncated = _timeouts(terminated, request.time_limit)
        meta = request.meta(path, hdf5.attributes(file) | hdf5.constants(arrays))
        if arrays.pop("metadata", None):
            request.warn(path, "the arrays in metadata, such as a policy's weights, are left out.")
        request.expect(int((terminated | truncated)[:-1].sum()) + 1)
        for episode in flat.episodes(
            obs,
            action,
            reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            fields=as_fields(arrays),
        ):
            yield episode | {"meta": meta}
