"""The large fields of a bank on disk: each is a file of rows, which `update` changes in place."""

import os
import re
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from replaybank import _files, _saved
from replaybank.bank.columns import Column

NAMES = re.compile(r"[0-9]+\.field|updates\.journal")
_JOURNAL = "updates.journal"


def _write_at(path: Path, offset: int, *arrays: np.ndarray) -> None:
    with open(path, "r+b") as file:
        file.seek(offset)
        for array in arrays:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class FileColumn(Column):
    """It has more slots than the bank has room for. A new row thus replaces one that no manifest refers to.

    Transition `n` is at `n % len(array)`.
    """

    def __init__(
        self, path: Path, capacity: int, slots: int, shape: tuple[int, ...], dtype: np.dtype, mode: str
    ):
        self.path, self.capacity, self.shape, self.dtype = path, capacity, shape, dtype
        self._row_bytes = prod(shape) * dtype.itemsize
        if mode != "w+" and not (path.exists() and path.stat().st_size == slots * self._row_bytes):
            raise ValueError(f"The file {path} is missing or has the wrong size. Put it back from a copy.")
        self.array = np.asarray(np.memmap(path, dtype, mode, shape=(slots, *shape)))  # type: ignore[call-overload]

    @property
    def nbytes(self) -> int:
        return 0

    def prepare(self, first: int, values: np.ndarray) -> None:
        """Write through the file, where a full disk is an error. Through the mapping it is a crash."""
        start = first % len(self.array)
        room = len(self.array) - start
        _write_at(self.path, start * self._row_bytes, values[:room])
        if len(values) > room:
            _write_at(self.path, 0, values[room:])

    def write(self, first: int, values: np.ndarray) -> None:
        """Nothing is left to do: `prepare` wrote the rows."""

    def update(self, numbers: np.ndarray, values: np.ndarray) -> None:
        self.array[numbers % len(self.array)] = values

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return self.array.take(numbers % len(self.array), 0)

    def state(self, count: int) -> _saved.State:
        return {"values": self.array[:count], "slots": len(self.array)}

    def restore(self, state: _saved.State, count: int) -> None:
        _saved.expect(_saved.field(state, "slots", int) == len(self.array), "a field's file has other slots")


class Journal:
    """Holds a copy of an update while it is applied, so that one cut off by a kill can be finished.

    The file is int64: the number of transitions, or 0 if there is nothing to finish; the number of columns;
    their positions; the transitions' numbers. Each column's new rows follow.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / _JOURNAL

    def begin(self, numbers: np.ndarray, changes: dict[int, np.ndarray]) -> None:
        self._path.touch()
        _write_at(self._path, 0, np.array([0, len(changes), *changes], np.int64), numbers, *changes.values())
        _write_at(self._path, 0, np.array([len(numbers)], np.int64))

    def end(self) -> None:
        if self._path.exists():
            _write_at(self._path, 0, np.zeros(1, np.int64))

    def sync(self) -> None:
        if self._path.exists():
            _files.sync_file(self._path)

    def finish(self, columns: Sequence[Column]) -> None:
        """Apply the update that was under way, if one was."""
        if not (self._path.exists() and np.fromfile(self._path, np.int64, 1).any()):
            return
        with open(self._path, "rb") as file:

            def read(dtype: np.dtype | type, *shape: int) -> np.ndarray:
                size = prod(shape) * np.dtype(dtype).itemsize
                _saved.expect(
                    0 <= size <= os.fstat(file.fileno()).st_size - file.tell(), f"{self._path} is cut off"
                )
                return np.fromfile(file, dtype, prod(shape)).reshape(shape)

            rows, changed = read(np.int64, 2).tolist()
            positions, numbers = read(np.int64, changed).tolist(), read(np.int64, rows)
            for position in positions:
                is_valid = 0 <= position < len(columns) and isinstance(columns[position], FileColumn)
                _saved.expect(is_valid, f"{self._path} names a field that has no file")
                columns[position].update(
                    numbers, read(columns[position].dtype, rows, *columns[position].shape)
                )
