"""Finding and decoding the observations at given places, across segments."""

from collections.abc import Sequence
from functools import partial
from operator import is_

from replaybank import _core
from replaybank.codec.reader import new_reader
from replaybank.storage.base import Geometry
from replaybank.storage.segment import Shown


class Lookup:
    """Reads from a fixed list of segments, which it keeps alive. Only the last may still grow.

    `locate` takes places, an `Order` and the number of transitions, and gives runs and their order. With
    those two bound, `read` is a `Pending`.
    """

    def __init__(self, geometry: Geometry, segments: Sequence[Shown]) -> None:
        self.geometry = geometry
        self.segments = list(segments)
        self.tracks = [track for segment in segments for track in segment.tracks]
        self._layouts = [track.layout.compiled for track in self.tracks]
        self._point_at(self.segments)

    def _point_at(self, segments: list[Shown]) -> None:
        geometry = self.geometry
        reader = new_reader([view for segment in segments for view in segment.views], self._layouts)
        self.read = partial(reader.read, geometry.shape, geometry.dtype)
        self.locate = _core.Locator(segments, geometry.sides).locate

    def advance(self, newest: Shown) -> None:
        """The last segment has grown, and has the same tracks."""
        last = self.segments[-1]
        if newest.ends is not last.ends or not all(map(is_, newest.views, last.views)):
            self._point_at([*self.segments[:-1], newest])
        self.segments[-1] = newest
