"""The large fields in a folder of version 3 or 4: bare arrays, and a journal of the update under way."""

import os
import re
from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path

import numpy as np

from replaybank import _saved
from replaybank.storage.circular import SlotArray
from replaybank.storage.columns import Column, Overwritten

NAMES = re.compile(r"[0-9]+\.field|updates\.journal")
LAST_VERSION = 4


class BareField(Column):
    """For reading only. Its rows do not say whose they are, so they are trusted only until the next flush.

    :param is_behind: whether a writer has replaced the manifest since it was read
    """

    is_plain = False
    blocks = None  # type: ignore[assignment]

    def __init__(
        self,
        stem: Path,
        capacity: int,
        slots: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        is_behind: Callable[[], bool],
    ) -> None:
        self.capacity = capacity
        self.shape = shape
        self.dtype = self.kept = dtype
        self._path = stem.with_suffix(".field")
        self._is_behind = is_behind
        if not (self._path.exists() and self._path.stat().st_size == slots * prod(shape) * dtype.itemsize):
            raise ValueError(
                f"The file {self._path} is missing or has the wrong size. Put it back from a copy."
            )
        self._rows = np.asarray(np.memmap(self._path, dtype, "r", shape=(slots, *shape)))
        self.unfinished: dict[int, np.ndarray] = {}  # the journal's rows, by transition

    @property
    def nbytes(self) -> int:
        return 0

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        values = self._rows.take(numbers % len(self._rows), 0)
        for number in self.unfinished.keys() & set(numbers.ravel().tolist()) if self.unfinished else ():
            values[numbers == number] = self.unfinished[number]
        if numbers.size and self._is_behind():
            raise Overwritten(numbers.min(), self._path)
        return values

    def slot_arrays(self) -> list[SlotArray]:
        return []

    def state(self, count: int) -> _saved.State:
        last = count - 1
        numbers = last - (last - np.arange(min(count, self.capacity))) % self.capacity
        return {"values": self.take(numbers, numbers)}

    def restore(self, state: _saved.State, count: int) -> None:
        _saved.expect(_saved.field(state, "slots", int) == len(self._rows), "a field's file has other slots")


def read_journal(folder: Path, fields: Mapping[int, BareField]) -> None:
    """Give each field, by its position, the rows of the update that a kill cut off.

    The file is int64: the number of transitions, or 0 if there is nothing to finish; the number of columns;
    their positions; the transitions' numbers. Each column's new rows follow.
    """
    path = folder / "updates.journal"
    if not (path.exists() and np.fromfile(path, np.int64, 1).any()):
        return
    with open(path, "rb") as file:

        def read(dtype: np.dtype | type, *shape: int) -> np.ndarray:
            size = prod(shape) * np.dtype(dtype).itemsize
            _saved.expect(0 <= size <= os.fstat(file.fileno()).st_size - file.tell(), f"{path} is cut off")
            return np.fromfile(file, dtype, prod(shape)).reshape(shape)

        rows, changed = read(np.int64, 2).tolist()
        positions = read(np.int64, changed).tolist()
        numbers = read(np.int64, rows).tolist()
        for position in positions:
            _saved.expect(position in fields, f"{path} names a field that has no file")
            field = fields[position]
            field.unfinished = dict(zip(numbers, read(field.dtype, rows, *field.shape), strict=True))


def had_writer(manifest: _saved.State) -> bool:
    """These versions name no writer's session. Only a checkpoint's buffer has an empty identity."""
    return _saved.check_version(manifest) <= LAST_VERSION and manifest.get("identity") != ""
