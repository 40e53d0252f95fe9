"""The arrays of a zarr store, in a folder or a zip file. Each is checked before it is opened."""

import json
import zipfile
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any

from replaybank._extras import require
from replaybank.datasets import npy
from replaybank.datasets.arrays import Array, naming
from replaybank.datasets.request import Request

_METADATA = ".zarray", "zarr.json"  # in versions 2 and 3 of the format


def root_of(path: Path, array: str) -> str | None:
    """Where the store that holds `array` begins inside `path`, or None. A zip may hold the store's folder."""
    wanted = [f"{array}/{name}" for name in _METADATA]
    if path.is_dir():
        return "" if any((path / each).is_file() for each in wanted) else None
    roots = {
        name.removesuffix(each) for name in npy.zip_names(path) for each in wanted if name.endswith(each)
    }
    if len(roots) > 1:
        raise ValueError(f"It holds several stores, {sorted(roots)}. Unzip it, and give one.")
    return roots.pop() if roots else None


class Store(ExitStack):
    def __init__(self, path: Path, root: str, request: Request) -> None:
        super().__init__()
        self._zarr = require("zarr", "datasets")
        self._path = path
        self._root = root
        self._request = request
        self._store: Any
        if path.is_dir():
            self._store = str(path.resolve())
            self._bytes = lambda name: (path / name).read_bytes()
            self._files = {each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file()}
        else:
            archive = self.enter_context(zipfile.ZipFile(path))
            self._store = self._zarr.storage.ZipStore(str(path), mode="r")
            self._bytes = lambda name: archive.read(root + name)
            self._files = {name.removeprefix(root) for name in archive.namelist() if name.startswith(root)}

    def _metadata(self, name: str) -> list[dict[str, Any]]:
        with naming(name):
            files = [f"{name}/{each}" for each in _METADATA]
            return [dict(json.loads(self._bytes(file))) for file in files if file in self._files]

    def names(self, group: str) -> dict[str, Any]:
        """The full names of a group's arrays, nested as its groups are."""
        found: dict[str, Any] = {}
        for file in sorted(self._files):
            name, _, last = file.rpartition("/")
            if last in _METADATA and name.startswith(f"{group}/") and "shape" in self._metadata(name)[0]:
                *parents, key = name.split("/")[1:]
                place = found
                for parent in parents:
                    if not isinstance(place := place.setdefault(parent, {}), dict):
                        raise ValueError(f"{name} lies inside another array. Move it out.")
                place[key] = name
        return found

    def array(self, name: str) -> Array:
        described = self._metadata(name)
        codecs = json.dumps(
            [each.get(key) for each in described for key in ("compressor", "filters", "codecs")]
        )
        if "pickle" in codecs.lower():
            raise ValueError(
                f"{name} holds a pickle, and opening one runs code. Save it again as an array of numbers."
            )
        try:
            array = Array(name, self._zarr.open_array(self._store, path=self._root + name, mode="r"))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"zarr cannot open {name}: {error}. If it needs a codec, as UMI's images do, register that "
                "first, or leave the array out with keys."
            ) from error
        self._check_chunks(array, described[0])
        return array

    def _check_chunks(self, array: Array, described: dict[str, Any]) -> None:
        """zarr reads an absent chunk as the fill value, so a copy that broke off would pass for whole."""
        chunks = getattr(array.source, "shards", None) or array.chunks or ()
        needed = prod(-(-size // max(chunk, 1)) for size, chunk in zip(array.shape, chunks, strict=True))
        inside = (
            file.removeprefix(f"{array.name}/") for file in self._files if file.startswith(f"{array.name}/")
        )
        present = sum(
            file[:1].isdigit() or file[:2] in ("c", "c/", "c.") for file in inside if file[-1:] != "/"
        )
        if present >= needed:
            return
        lack = f"{array.name} has {present:,} of its {needed:,} chunks"
        # The zarr 2 library writes every chunk. zarr 3 leaves out blank ones, and always names a separator.
        if described.get("zarr_format") == 2 and "dimension_separator" not in described:
            raise ValueError(f"{lack}, so it is cut short. Copy or download it again.")
        self._request.warn(self._path, f"{lack}. The others are read as blank, as zarr reads them.")
