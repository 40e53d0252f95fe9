"""OGBench's `.npz` files: flat arrays, in which `terminals` marks the row of each final observation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.bank.making import flat
from replaybank.datasets import npy
from replaybank.datasets.arrays import length
from replaybank.datasets.request import Request, as_fields, before_and_after

_ARRAYS = "observations", "actions", "terminals"


def fits(path: Path) -> bool:
    return {f"{name}.npy" for name in _ARRAYS} <= set(npy.zip_names(path))


def episodes(path: Path, request: Request) -> Iterator[dict[str, Any]]:
    with npy.zipped(path) as arrays:
        if others := sorted(arrays.keys() & {"rewards", "next_observations", "timeouts"}):
            raise ValueError(
                f"It has {others}, which OGBench's files lack, so its terminals may mean something else. "
                "Pass its arrays to Bank.from_arrays."
            )
        rows = length(request.picked(arrays["observations"]), "observations")
        is_final = flat.flags("terminals", arrays.pop("terminals"), rows)
        cursors = flat.cursors("", arrays)
        flat.check_rows(cursors, rows, "as observations has")
        ends = (np.flatnonzero(is_final[:-1]) + 1).tolist() + [rows] * (rows > 0)
        request.expect(len(ends))
        for count in np.diff([0, *ends]).tolist():
            taken = flat.take(cursors, count)
            if count == 1:
                request.warn(path, "an episode of one observation has no step, and is left out.")
                continue
            yield {
                "obs": taken.pop("observations"),
                "action": taken.pop("actions")[:-1],  # The last leads nowhere. OGBench's loader drops it too.
                "reward": np.zeros(count - 1, np.float32),
                "terminated": False,
                **as_fields(before_and_after(taken)),
            }
