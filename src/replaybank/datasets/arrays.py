"""An array in a file, which is read in slices, within a limit, and named in every error."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 4 << 30  # of one array, in one episode or chunk
MAX_ROWS = 1 << 28  # A flat file's rewards and flags are read whole.


@contextmanager
def naming(name: str) -> Iterator[None]:
    """For calls into a file's library. Each decompressor has errors of its own for damaged input."""
    try:
        yield
    except (MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"{name} is cut short or damaged ({str(error).rstrip('.')}). Copy or download it again."
        ) from error


def check_size(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if (nbytes := prod(shape) * dtype.itemsize) > MAX_BYTES:
        raise ValueError(
            f"{name} claims {nbytes:,} bytes in one episode or chunk, of shape {shape}. The limit is "
            f"{MAX_BYTES:,}. Split it, or leave it out with keys."
        )


def starts_with(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


class Array:
    """`source` has a shape and a dtype, and gives a NumPy array for a slice of rows."""

    def __init__(self, name: str, source: Any) -> None:
        self.name = name
        self.source = source
        self.shape = tuple(source.shape or ())
        self.dtype = np.dtype(source.dtype)
        self.chunks = getattr(source, "chunks", None)
        if self.shape and self.shape[0] > MAX_ROWS:
            raise ValueError(
                f"{name} claims {self.shape[0]:,} rows. The limit is {MAX_ROWS:,}. Split the file."
            )

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not self.is_numeric:
            raise ValueError(
                f"{self.name} holds {self.dtype}, not numbers. An observation can be left out with keys."
            )
        count = len(range(*rows.indices(self.shape[0])))
        check_size(self.name, (count, *self.shape[1:]), self.dtype)
        check_size(self.name, self.chunks or (), self.dtype)
        with naming(self.name):
            return self.source[rows]


def length(arrays: Any, name: str) -> int:
    """The rows of an array, or of the first of nested ones."""
    while isinstance(arrays, dict) and arrays:
        arrays = next(iter(arrays.values()))
    if isinstance(arrays, dict) or not arrays.shape:
        raise ValueError(f"{name} needs a row for each step, but has none.")
    return arrays.shape[0]
