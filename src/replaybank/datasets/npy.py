"""NumPy's arrays inside gzip and zip files, read in slices. `np.load` can only read all of one."""

import gzip
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.arrays import Array, check_size, naming, starts_with

_PIECE = 1 << 18  # bytes: it stays in the cache between the decompressor and the array


class _Stream:
    """An open `.npy` file. Going back in it decompresses it again from its start."""

    def __init__(self, name: str, file: Any) -> None:
        self._file = file
        with naming(name):
            is_pickle = file.peek(1)[:1] == b"\x80"
            if not is_pickle:
                is_first_version = np.lib.format.read_magic(file) == (1, 0)
                formats = np.lib.format
                header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
                self.shape, is_by_column, self.dtype = header(file)
        if is_pickle or self.dtype.hasobject:
            raise ValueError(
                f"{name} holds a pickle, and opening one runs code. Save it again as an array of numbers."
            )
        self._start = file.tell()
        self._whole = None
        if is_by_column or not self.shape:  # Its rows do not lie one after another.
            check_size(name, self.shape, self.dtype)
            with naming(name):
                self._whole = self._next(self.shape[::-1]).T

    def _next(self, shape: tuple[int, ...]) -> np.ndarray:
        array = np.empty(shape, self.dtype)
        memory = array.reshape(-1).view(np.uint8).data
        for start in range(0, len(memory), _PIECE):
            piece = memory[start : start + _PIECE]
            if self._file.readinto(piece) < len(piece):
                raise EOFError(f"it ends before its shape {self.shape} is filled")
        self._file.peek(1)  # At the end, this checks the checksum.
        return array

    def __getitem__(self, rows: Any) -> np.ndarray:
        if self._whole is not None:
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        offset = self._start + start * prod(self.shape[1:]) * self.dtype.itemsize
        if offset != self._file.tell():
            self._file.seek(offset)
        return self._next((stop - start, *self.shape[1:]))


@contextmanager
def gzipped(path: Path) -> Iterator[Array]:
    with gzip.open(path) as file:
        yield Array(path.name, _Stream(path.name, file))


def zip_names(path: Path) -> list[str]:
    """Empty for what is not a zip file."""
    if not starts_with(path, b"PK\x03\x04"):
        return []
    with naming(path.name), zipfile.ZipFile(path) as archive:
        return archive.namelist()


@contextmanager
def zipped(path: Path) -> Iterator[dict[str, Array]]:
    """The arrays of an `.npz` file."""
    with ExitStack() as stack:
        with naming(path.name):
            archive = stack.enter_context(zipfile.ZipFile(path))
        arrays = {}
        for member in archive.namelist():
            key = member.removesuffix(".npy")
            name = f"{key} in {path.name}"
            with naming(name):
                file = stack.enter_context(archive.open(member))
            arrays[key] = Array(name, _Stream(name, file))
        yield arrays
