"""A folder with an `.npz` for each episode, as DrQ-v2, ExORL and DreamerV2 write. Row 0 has no action."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.bank.making import flat
from replaybank.datasets import npy
from replaybank.datasets.arrays import length
from replaybank.datasets.request import Request, as_fields, before_and_after, whole


def _files(folder: Path) -> list[Path]:
    """In the order of the numbers in their names. macOS leaves a hidden `._` file beside each."""

    def order(path: Path) -> list[Any]:
        return [
            int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", path.name))
        ]

    return sorted((path for path in folder.glob("[!.]*.npz") if path.is_file()), key=order)


def fits(path: Path) -> bool:
    return path.is_dir() and any("action.npy" in npy.zip_names(file) for file in _files(path))


def _episode(arrays: dict[str, Any], rows: int, request: Request) -> dict[str, Any]:
    reason = "as action has"
    action = whole(arrays.pop("action"), rows, reason)
    reward = flat.column("reward", arrays.pop("reward"), rows) if "reward" in arrays else np.zeros(rows)
    for name, inner in (("is_first", slice(1, None)), ("is_last", slice(-1))):
        if (array := arrays.pop(name, None)) is not None and flat.flags(name, array, rows)[inner].any():
            raise ValueError(f"{array.name} is set in mid-episode, but a file must hold one episode.")
    fields = {}
    discount = None
    terminated = False
    if "discount" in arrays:
        discount = flat.column("discount", arrays.pop("discount"), rows)[1:]
        terminated = discount[-1] == 0
    if "is_terminal" in arrays:
        fields["is_terminal"] = flat.flags("is_terminal", arrays.pop("is_terminal"), rows)[1:]
        terminated |= fields["is_terminal"][-1]
    if "observation" in arrays:
        obs = arrays.pop("observation")
    else:  # Dreamer's observation is all that it does not merely log.
        obs = {name: arrays.pop(name) for name in list(arrays) if not name.startswith("log_")}
    return {
        "obs": whole(request.picked(obs), rows, reason),
        "action": action[1:],
        "reward": reward[1:],
        "discount": discount,
        "terminated": terminated,
        **as_fields(fields | before_and_after(whole(arrays, rows, reason))),
    }


def episodes(path: Path, request: Request) -> Iterator[dict[str, Any]]:
    files = _files(path)
    request.expect(len(files))
    for file in files:
        with npy.zipped(file) as arrays:
            if "action" not in arrays or (rows := length(arrays["action"], f"action in {file.name}")) < 2:
                request.warn(path, f"{file.name} holds no action that was taken, and is left out.")
                continue
            episode = _episode(arrays, rows, request)
        yield episode | {"meta": request.meta(path, {"name": file.name})}
