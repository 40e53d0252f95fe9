"""The parts of a saved state that are more than arrays and JSON values."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._saved import State


@dataclass(eq=False)
class Piece:
    """A part that never changes, and so can be a file of its own.

    A snapshot or a pickle holds its `contents()`. A folder holds a file, and lists it with its `label`.
    """

    contents: Callable[[], State]
    label: State
    checksum: str | None = None  # known once it has been written to a folder, or found in one
    path: Path | None = None  # the file that `contents` maps, if it is not in memory
    is_growing: bool = False  # a copy of the open segment, most of whose bytes the next copy will repeat

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.contents(),)


@dataclass(eq=False)
class Live:
    """A part that lies in files which go on changing. Their own folder's manifest holds only its `listing`.

    Anything else holds its `contents`. Given a folder, those may lie in a temporary file there.
    """

    listing: State
    contents: Callable[[Path | None], State]


def detached(state: Any, pieces: bool = False) -> Any:
    """A state that later changes to its owner do not reach. With `pieces`, it needs none of its files."""
    if isinstance(state, Live):
        return state.contents(None)
    if isinstance(state, Piece):
        return detached(state.contents()) if pieces else state
    if type(state) is dict:
        return {name: detached(value, pieces) for name, value in state.items()}
    if type(state) is list:
        return [detached(value, pieces) for value in state]
    return state.copy() if type(state) is np.ndarray else state
