"""What Minari can store, and where its datasets go."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from operator import itemgetter
from typing import Any

from gymnasium import spaces

from replaybank._extras import require
from replaybank.schema.tree import mapped

minari = require("minari", "minari")
require("minari.dataset._storages.hdf5_storage", "minari")

FIELDS = "replaybank_fields"  # in a dataset's metadata: the space of each info that was a bank's field
HAS_DISCOUNTS = "replaybank_discounts"  # there too: whether the info "discount" was the steps' own


def opened(dataset: Any) -> Any:
    """A `MinariDataset`, given one or the id of a local one."""
    if isinstance(dataset, str):
        try:
            return minari.load_dataset(dataset, download=False)
        except FileNotFoundError as error:
            if (folder := minari.storage.get_dataset_path(dataset) / "data").exists():
                raise
            # Minari's message suggests download=True, which our functions do not take.
            raise FileNotFoundError(
                f"The dataset {dataset} was not found locally, in {folder.parent}. Check the id, or fetch it "
                "with minari.download_dataset."
            ) from error
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(
            f'dataset must be a MinariDataset or an id such as "pong/random-v0", not {dataset!r}.'
        )
    return dataset


def row(values: Any, index: Any) -> Any:
    """`values[index]`, for each array in nested dicts and tuples."""
    return mapped(itemgetter(index), values)


def is_hdf5_name(key: Any) -> bool:
    if not isinstance(key, str) or key in ("", "."):
        return False
    return not any(letter in "/\0" or "\ud800" <= letter <= "\udfff" for letter in key)


def check_storable(space: spaces.Space, owner: str) -> None:
    """Refuse a space whose values Minari would not read back."""
    if isinstance(space, spaces.Dict):
        for key, inner in space.spaces.items():
            if not is_hdf5_name(key):
                raise ValueError(
                    f"Minari cannot store the key {key!r} of {owner}. A key is a name in an HDF5 file: text "
                    'other than "" and ".", with no "/". Rename it.'
                )
            check_storable(inner, owner)
    elif isinstance(space, spaces.Tuple):
        for inner in space.spaces:
            check_storable(inner, owner)
    else:
        try:
            minari.serialization.deserialize_space(minari.serialization.serialize_space(space))
        except (TypeError, ValueError, AssertionError) as error:
            raise ValueError(f"Minari cannot store {space}, in {owner}: {error}") from error


def check_new_id(dataset_id: str) -> None:
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError) as error:
        raise ValueError(f'{dataset_id!r} is not a Minari id. Use the form "pong/random-v0".') from error
    if not os.path.isabs(os.environ.get("MINARI_DATASETS_PATH", os.getcwd())):
        raise ValueError("Minari cannot write under a relative MINARI_DATASETS_PATH. Make it absolute.")
    if (folder := minari.storage.get_dataset_path(dataset_id)).exists():
        raise FileExistsError(f"The dataset {dataset_id} already exists, in {folder}. Choose another id.")


@contextmanager
def removed_on_failure(dataset_id: str) -> Iterator[None]:
    """Remove the dataset, and the namespaces that were made for it, if writing it fails."""
    folder = minari.storage.get_dataset_path(dataset_id)
    new_namespaces = list(takewhile(lambda parent: not parent.exists(), folder.parents))
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        for namespace in new_namespaces:
            if not any(path.is_dir() for path in namespace.glob("*")):  # another export may be using it
                shutil.rmtree(namespace, ignore_errors=True)
        raise
