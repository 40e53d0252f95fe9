"""The segment that is being written. Frames come into it encoded from pixels, or merged from other logs."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from replaybank import _core
from replaybank._core import MAX_LANE_FRAMES
from replaybank.codec.log import FrameLog, resized, roomy
from replaybank.codec.threads import on_threads
from replaybank.schema.remote import Remote
from replaybank.storage.layout import Layout
from replaybank.storage.remote_track import RemoteTrack
from replaybank.storage.segment import MAX_TRACKS, Segment, Track

_SPARE_ROWS = 256  # stopping to grow takes as long as several adds


class OpenSegment(Segment):
    """A method that gives False has found it full, and has added no row: close it.

    :param new_log: gives an empty log of so many lanes, for frames in `layout`
    :param groups: the environments, in groups
    """

    is_open = True

    def __init__(
        self,
        first: int,
        sides: int,
        layout: Layout,
        new_log: Callable[[int], FrameLog],
        groups: Sequence[range],
    ) -> None:
        super().__init__(first, (), np.zeros((0, sides), np.uint16), sides)
        self.layout = layout
        self._new_log = new_log
        self._ranges = groups
        self.encoded: list[int] = []  # the tracks that were not merged
        # The key True is for transitions of none of the environments.
        self.writers: dict[bool, _core.SegmentWriter] = {}
        self._written: dict[bool, list[FrameLog]] = {}
        self._remote: tuple[int, RemoteTrack] | None = None
        self._merges: dict[Hashable, int] = {}

    @property
    def has_recorded(self) -> bool:
        """Whether it has encoded transitions of none of the environments."""
        return True in self.writers

    @property
    def merged(self) -> list[Track]:
        return [self.tracks[number] for number in self._merges.values()]

    def _add_track(self, track: Track) -> int:
        width = self.sides + (2 if self.tracks else len(track.log.counts) > 1)
        self.ends = resized(self.ends, width, axis=1)
        self.tracks = (*self.tracks, track)
        return len(self.tracks) - 1

    def make_room(self, rows: int, is_recorded: bool) -> _core.SegmentWriter:
        """Get ready for so many more rows, and give what writes them. Recorded ones are all in one lane."""
        if is_recorded not in self.writers:
            writer = _core.SegmentWriter(self.layout.compiled)
            logs = [self._new_log(len(envs)) for envs in ([range(1)] if is_recorded else self._ranges)]
            for log in logs:
                self.encoded.append(self._add_track(Track(self.layout, log)))
                writer.add_track(self.encoded[-1], len(log.counts), log.encoder)
            self._written[is_recorded] = logs
            self.writers[is_recorded] = writer
        if self.rows + rows > len(self.ends):
            self.ends = resized(self.ends, roomy(self.rows + rows) + _SPARE_ROWS)
        return self.writers[is_recorded]

    def finish(self, waiting: _core.WaitingFrames, is_recorded: bool) -> bool:
        """Encode the frames that a writer has left, because a log needs more room or is Python's to write."""
        logs = self._written[is_recorded]
        if logs[0].encoder is None and not waiting.is_full:

            def append(track: int) -> bool:
                lanes = waiting.lanes(track)
                return logs[track].append(waiting.take_frames(track), lanes)

            return all(on_threads(append, range(len(logs))))
        while not (waiting.is_full or waiting.is_done):
            for track, log in enumerate(logs):
                if len(lanes := waiting.lanes(track)) and not log.make_room(lanes):
                    return False
            self.writers[is_recorded].resume(waiting)
        return not waiting.is_full

    def append_remote(self, envs: np.ndarray, sides: Sequence[Remote], flags: np.ndarray) -> bool:
        """The same for observations on a device, given their encoder's comparison."""
        if self._remote is None:
            remote = RemoteTrack(self.layout, self._ranges[-1].stop)
            self.encoded.append(self._add_track(Track(self.layout, remote.log)))
            self._remote = self.encoded[-1], remote
        if (ends := self._remote[1].append(envs, sides, flags, MAX_LANE_FRAMES)) is None:
            return False
        self._extend(np.column_stack([ends, envs, np.full(len(envs), self._remote[0])]))
        return True

    def _extend(self, ends: np.ndarray) -> None:
        if (stop := self.rows + len(ends)) > len(self.ends):
            self.ends = resized(self.ends, roomy(stop) + _SPARE_ROWS)
        self.ends[self.rows : stop] = ends[:, : self.ends.shape[1]]
        self.rows = stop

    def merge(self, source: Segment, rows: np.ndarray) -> bool:
        """Add these rows of a closed segment, without decoding them."""
        lanes = source.lanes(rows)
        owners = source.track_numbers(rows)
        sides = self.sides
        new = np.zeros((len(rows), sides + 2), np.uint16)
        for number, (layout, log) in enumerate(source.tracks):
            at: slice | np.ndarray = (
                np.flatnonzero(owners == number) if len(source.tracks) > 1 else slice(None)
            )
            if not len(ends := source.ends[rows[at], :sides].astype(np.int64)):
                continue
            if (key := (layout, log.kind)) not in self._merges:
                if len(self.tracks) + len(self._ranges) + 1 >= MAX_TRACKS:
                    return False
                self._merges[key] = self._add_track(Track(layout, log.empty()))
            target = self.tracks[self._merges[key]].log
            needed = _core.needed_frames(lanes[at], layout.depth, ends, target.counts.item(0))
            if needed is None or not target.merge(log, *needed):
                return False
            new[at, :sides] = ends
            new[at, -1] = self._merges[key]
        self._extend(new)
        return True
