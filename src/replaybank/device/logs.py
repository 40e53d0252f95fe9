"""The copy of a frame log on a device. Only what the log has gained since the last batch is sent."""

from typing import Any, NamedTuple

import numpy as np

from replaybank import _core
from replaybank._core import RICE_GROUP, LogView, address_of
from replaybank.codec.log import Extent
from replaybank.device.backend import Backend, Block
from replaybank.device.pages import Moves
from replaybank.storage.layout import Layout
from replaybank.storage.scaling import values_of
from replaybank.storage.segment import Track

CODECS = "tiles", "matches", "rice", "raw"  # as decode.cu numbers them
COLUMNS = 17  # of its `Log`
_ARRAYS = 4  # the codec's three, and the scale's values
_LEAST_ROOM = 4096
_NO_VALUES = np.zeros(0, np.int64)


def stack_of(layout: Layout, height: int, width: int, values: int) -> list[int]:
    """A `Stack`, for the kernels."""
    return [layout.depth, height, width, layout.unit, layout.itemsize if layout.scale else 0, values]


def work_bytes(track: Track) -> int:
    """The working memory that decode.cu needs for one frame."""
    log = track.log
    size = track.log.frame_size
    needed = 0
    if log.NAME == "tiles":
        needed = 20 * -(-log.height // 8) * -(-log.width // 8)
    elif log.NAME == "matches":
        pixel = log.form.pixel  # type: ignore[attr-defined]
        needed = size // pixel * (16 if pixel == 4 else 8) + 4 * (1 + size // 3) + 12 * (size // pixel // 9)
    elif log.NAME == "rice":
        needed = 3 * (size + RICE_GROUP) + size // RICE_GROUP + log.width + 4 * RICE_GROUP
    return -(-needed // 16) * 16


class _Contents(NamedTuple):
    """What a log has besides its lanes."""

    numbers: tuple[int, ...]  # `Log.numbers`
    arrays: list[tuple[int, int]]  # the address and the bytes in use of each of `Log.arrays`


def _start(array: np.ndarray, rows: int) -> tuple[int, int]:
    return address_of(array), array[:rows].nbytes


def _contents(log: Any, members: dict[str, Any], usage: Any) -> _Contents:
    """`members` are those of the log's view, and `usage` is from its extent."""
    if log.NAME == "tiles":
        tiles, blocks, has_base = usage
        base = members["base"]
        arrays = [
            _start(members["tiles"], tiles),
            _start(members["blocks"], blocks),
            _start(base, len(base) * has_base),
        ]
        return _Contents(members["widths"], arrays)
    if log.NAME == "matches":
        return _Contents(tuple(map(int, log.form)), [_start(members["links"], usage)])
    if log.NAME == "rice":
        ends = members["key_ends"]
        return _Contents((0, 0, 0), [_start(members["keys"], ends.item(usage)), _start(ends, usage + 1)])
    return _Contents((0, 0, 0), [])


class _Room(NamedTuple):
    """Where the parts of a log lie in its block."""

    block: Block
    index_at: int
    index_width: int
    lanes_at: np.ndarray  # the address of each lane's records, and of the end of the last
    lane_sizes: np.ndarray
    arrays_at: list[int]  # likewise


class LogCopy:
    """`row` is its `Log`. It is a new list whenever the copy has moved, as is `block`."""

    def __init__(self, backend: Backend, track: Track, is_open: bool) -> None:
        self._backend = backend
        self._layout = track.layout
        self._is_open = is_open
        self._values = (
            values_of(track.layout.scale, track.layout.itemsize) if track.layout.scale else _NO_VALUES
        )
        self._room: _Room | None = None
        self._counts = np.zeros(len(track.log.counts), np.int64)
        self._sizes = np.zeros(0, np.int64)
        self._extent: Extent | None = None
        self._contents = _Contents((), [])
        self._pictures = 0
        self._frames = -1
        self.row: list[int] = []

    @property
    def block(self) -> Block:
        assert self._room is not None
        return self._room.block

    def catch_up(
        self, log: Any, view: LogView, extent: Extent, moves: list[Moves], kept: list[object]
    ) -> None:
        """Add to `moves` what brings it up to this moment of its log, unless it is there or further on."""
        if extent == self._extent:
            return
        counts = np.frombuffer(extent[0], np.int64)
        if (frames := sum(counts.tolist())) <= self._frames:
            return
        contents = _contents(log, view.members, extent[1])
        contents.arrays.extend([(0, 0)] * (_ARRAYS - 1 - len(contents.arrays)))
        contents.arrays.append((address_of(self._values), self._values.nbytes))
        pictures = extent[1] if log.NAME == "matches" else 0
        sizes = _core.record_bytes(view, counts, pictures)
        if contents.numbers != self._contents.numbers:  # its ids have grown wider, so all of it has changed
            kept.append(self._room)
            self._room = None
            self._counts = 0 * counts
            self._pictures = 0
            self._frames = 0
            self._contents = _Contents((), [(0, 0)] * _ARRAYS)
        room = self._room
        if room is None or not self._fits(room, counts, sizes, contents):
            room = self._relocate(log, counts, sizes, contents, moves, kept)
        moves.append(
            _core.new_records(
                view,
                self._counts,
                self._pictures,
                counts,
                pictures,
                room.index_at,
                room.index_width,
                room.lanes_at,
            )
        )
        for (address, size), (_, sent), at in zip(
            contents.arrays, self._contents.arrays, room.arrays_at, strict=False
        ):
            if size > sent:
                moves.append((address + sent, at + sent, size - sent, 1))
        self._extent = extent
        self._counts = counts
        self._sizes = sizes
        self._frames = frames
        self._contents = contents
        self._pictures = pictures

    @staticmethod
    def _fits(room: _Room, counts: np.ndarray, sizes: np.ndarray, contents: _Contents) -> bool:
        for number, (_, size) in enumerate(contents.arrays):
            if room.arrays_at[number] + size > room.arrays_at[number + 1]:
                return False
        return counts.item(counts.argmax()) < room.index_width and not np.count_nonzero(
            sizes > room.lane_sizes
        )

    def _relocate(
        self,
        log: Any,
        counts: np.ndarray,
        sizes: np.ndarray,
        contents: _Contents,
        moves: list[Moves],
        kept: list[object],
    ) -> _Room:
        """Take a new block, which for an open log has room to grow, and list the moves from the old one."""
        lanes = len(sizes)
        width = int(counts.max()) + 1
        arrays = [size for _, size in contents.arrays]
        if self._is_open:
            width += width // 2 + max(_LEAST_ROOM // 4 // len(counts), 8)
            sizes = sizes + sizes.max() // 2 + _LEAST_ROOM // lanes
            arrays = [size + size // 2 + _LEAST_ROOM for size in arrays]
        starts = np.concatenate([[0], sizes.cumsum()])
        parts = np.array([0, starts.nbytes, 4 * len(counts) * width, starts[-1], *arrays])
        offsets = (-(-parts // 16) * 16).cumsum()
        block = self._backend.allocate(offsets.item(-1))
        starts_at, index_at, data_at, *arrays_at = (block.address + offsets).tolist()
        room = _Room(block, index_at, width, data_at + starts, sizes, arrays_at)
        old = self._room
        kept += old, starts
        moves.append((address_of(starts), starts_at, starts.nbytes, 1))
        if old is not None:
            rows = 4 * np.arange(len(counts))
            sent = [size for _, size in self._contents.arrays]
            sources = old.index_at + rows * old.index_width, old.lanes_at[:-1], old.arrays_at[:-1]
            targets = (index_at + rows * width, room.lanes_at[:-1], arrays_at[:-1])
            used = ((4 * self._counts + 4) * (self._counts > 0), self._sizes, sent)
            columns = [np.concatenate(each) for each in (sources, targets, used)]
            moves.append(np.stack([*columns, 0 * columns[0]], axis=1))
        stack = stack_of(self._layout, log.height, log.width, arrays_at[3])
        self.row = [
            *stack,
            CODECS.index(log.NAME),
            width,
            *contents.numbers,
            index_at,
            starts_at,
            data_at,
            *arrays_at[:3],
        ]
        self._room = room
        return room
