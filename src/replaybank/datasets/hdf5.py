"""An HDF5 file as nested dicts of arrays. No link to another file is followed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaybank._extras import require
from replaybank.datasets.arrays import Array, check_size, naming, starts_with
from replaybank.datasets.request import Request
from replaybank.schema.tree import MAX_NESTING

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_COPY_IT = "which is not followed. Copy its data into this file."


def _open(path: Path) -> Any:
    h5py = require("h5py", "datasets")
    with naming(path.name):
        return h5py.File(path, "r")


def top_names(path: Path) -> list[str]:
    """Empty for what is not an HDF5 file."""
    if not starts_with(path, _SIGNATURE):
        return []
    with _open(path) as file, naming(path.name):
        return list(file)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    external = require("h5py", "datasets").h5l.TYPE_EXTERNAL
    with _open(path) as file:
        with naming(path.name):
            link = file.id.links.visit(lambda name, info: name if info.type == external else None, info=True)
        if link is not None:
            raise ValueError(f"{link.decode(errors='replace')} is a link to another file, {_COPY_IT}")
        yield file


def child(group: Any, name: str) -> Any:
    with naming(f"{group.name}/{name}".lstrip("/")):
        return group[name]


def tree(item: Any, depth: int = 0) -> Any:
    """An `Array` for a dataset, and a dict for a group, without its empty groups. Nothing is read yet."""
    name = item.name.lstrip("/")
    if hasattr(item, "shape"):
        if item.is_virtual or item.external:
            raise ValueError(f"{name} is a link to data in another file, {_COPY_IT}")
        return Array(name, item)
    if depth > MAX_NESTING or not hasattr(item, "keys"):
        raise ValueError(f"{name} is not an array, nor a group of them within {MAX_NESTING} levels.")
    parts = {key: tree(child(item, key), depth + 1) for key in item}
    return {key: part for key, part in parts.items() if part != {}}


def group(item: Any) -> dict[str, Any]:
    if not isinstance(arrays := tree(item), dict):
        raise ValueError(f"{arrays.name} is an array, but must be a group of them.")
    return arrays


def value(array: Array) -> Any:
    """All of a small dataset, which may be a single value or text."""
    check_size(array.name, array.shape, array.dtype)
    with naming(array.name):
        return array.source[()]


def attributes(item: Any) -> dict[str, Any]:
    with naming(f"An attribute of {item.name}"):
        return dict(item.attrs)


def numbered(parent: Any, prefix: str, path: Path, request: Request) -> list[str]:
    """The names `prefix_N` in a group, in the order of N. Any other gets a warning."""
    names = [name for name in parent if re.fullmatch(f"{prefix}_[0-9]+", name)]
    if others := sorted(set(parent) - set(names)):
        request.warn(path, f"{others} in {parent.name} are not episodes, and are left out.")
    request.expect(len(names))
    return sorted(names, key=lambda name: int(name.rpartition("_")[2]))


def constants(arrays: dict[str, Any]) -> dict[str, Any]:
    """Take the single values and the text out of `arrays`. They cannot be fields, and go in `meta`."""
    found = {}
    for name, part in list(arrays.items()):
        if isinstance(part, dict):
            if inner := constants(part):
                found[name] = inner
            if not part:
                del arrays[name]
        elif not (part.shape and part.is_numeric):
            found[name] = value(arrays.pop(name))
    return found
