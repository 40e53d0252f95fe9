"""The folder of a Minari data set, which the Minari adapter reads."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from replaybank._extras import require
from replaybank.bank.bank import Bank
from replaybank.datasets import hdf5
from replaybank.datasets.arrays import check_size, naming
from replaybank.schema.tree import leaves

_METADATA = "metadata.json"


def _data_folder(path: Path) -> Path | None:
    for folder in (path / "data", path):
        has_episodes = (folder / "main_data.hdf5").is_file() or (folder / "0" / _METADATA).is_file()
        if has_episodes and (folder / _METADATA).is_file():
            return folder
    return None


def fits(path: Path) -> bool:
    return path.is_dir() and _data_folder(path) is not None


def read(path: Path, keys: Collection[str] | None, options: dict[str, Any]) -> Bank:
    minari = require("minari", "minari")
    from replaybank.adapters.minari import import_dataset

    folder = _data_folder(path) or path
    with naming(_METADATA):
        described = set(json.loads((folder / _METADATA).read_bytes()))
    if not described >= {"observation_space", "action_space"}:
        raise ValueError(
            f"Its {_METADATA} lacks a space, so Minari would run the environment that it names. If you trust "
            "it, open it with Minari and pass it to import_dataset."
        )
    if (episodes := folder / "main_data.hdf5").is_file():
        with hdf5.opened(episodes) as file:
            for name in file:
                for array in leaves(hdf5.tree(hdf5.child(file, name))):
                    check_size(array.name, array.shape, array.dtype)
    return import_dataset(minari.MinariDataset(folder.resolve()), observation_keys=keys, **options)
