"""A part of a saved state that never changes, and so can be a file of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaybank._saved import State


@dataclass(eq=False)
class Piece:
    """A snapshot or a pickle holds its `contents()`. A folder holds a file, and lists it with its `label`."""

    contents: Callable[[], State]
    label: State
    checksum: str | None = None  # known once it has been written to a folder, or found in one
    path: Path | None = None  # the file that `contents` maps, if it is not in memory
    is_growing: bool = False  # a copy of the open segment, most of whose bytes the next copy will repeat

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.contents(),)
