"""What a bank knows of each recorder, and the saved form of that."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaybank import _saved
from replaybank.storage.piece import Piece

_INVALID = "its list of recorders is not valid"


class KnownRecorder(NamedTuple):
    """A recorder, as a bank knows it."""

    first: int  # of its streams
    streams: int
    expected: int  # the number of its next chunk
    heard: int  # all its transitions have lower numbers than this

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.streams)


class RecorderBlock(NamedTuple):
    """Some recorders, as they stood when it was made. It never changes, so a bank on disk writes it once."""

    names: list[str]
    piece: Piece

    @classmethod
    def of(cls, records: _saved.State) -> "RecorderBlock":
        return cls(records["names"], Piece(lambda: records, {}))

    @classmethod
    def restored(cls, saved: Any) -> tuple["RecorderBlock", _saved.State]:
        """The block, and its records, which have still to be checked."""
        records = saved.contents() if isinstance(saved, Piece) else saved
        names = _saved.field(records, "names", list)
        return cls(names, saved) if isinstance(saved, Piece) else cls.of(records), records


def state(recorders: Mapping[str, KnownRecorder], newest: np.ndarray, running: np.ndarray) -> _saved.State:
    """The records of some recorders. The arrays have an entry for each of the bank's streams."""
    return {
        "names": list(recorders),
        "numbers": np.array([known[1:] for known in recorders.values()], np.int64),
        "newest": np.concatenate([newest[known.span] for known in recorders.values()]),
        "running": np.concatenate([running[known.span] for known in recorders.values()]),
    }


def restored(records: Any) -> Iterator[tuple[str, KnownRecorder, np.ndarray, np.ndarray]]:
    """Each recorder, with its streams' `newest` and `running`. Its `first` counts among these records."""
    names = _saved.field(records, "names", list)
    numbers = _saved.array(records, "numbers", np.int64, len(names), 3).tolist()
    newest = _saved.array(records, "newest", np.int64, sum(streams for streams, _, _ in numbers))
    running = _saved.array(records, "running", bool, len(newest))
    _saved.expect(all(type(name) is str for name in names) and all(each[0] > 1 for each in numbers), _INVALID)
    first = 0
    for name, each in zip(names, numbers, strict=True):
        known = KnownRecorder(first, *each)
        yield name, known, newest[known.span], running[known.span]
        first += known.streams
