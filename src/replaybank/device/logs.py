"""The copy of a frame log on a device. Only what the log has gained since the last batch is sent."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from replaybank.codec import table
from replaybank.codec.log import Extent
from replaybank.codec.machine import address_of, array_at, inline, kernel
from replaybank.codec.matches import format as matches
from replaybank.codec.rice import frames as rice
from replaybank.codec.rice.groups import GROUP
from replaybank.codec.table import View, lane_index, lane_start, own_array
from replaybank.codec.tiles import format as tiles
from replaybank.device.backend import Backend, Block
from replaybank.device.pages import FROM, IS_FROM_HOST, SIZE, TO
from replaybank.storage.layout import Layout
from replaybank.storage.scaling import values_of
from replaybank.storage.segment import Track

CODECS = "tiles", "matches", "rice", "raw"  # as decode.cu numbers them
COLUMNS = 17  # of its `Log`
_ARRAYS, _LEAST_ROOM = 4, 4096  # the codec's three, and the scale's values
_NO_VALUES = np.zeros(0, np.int64)


def stack_of(layout: Layout, height: int, width: int, values: int) -> list[int]:
    """A `Stack`, for the kernels."""
    return [layout.depth, height, width, layout.unit, layout.itemsize if layout.scale else 0, values]


def work_bytes(track: Track) -> int:
    """The working memory that decode.cu needs for one frame."""
    log, size, needed = track.log, track.log.frame_size, 0
    if log.NAME == "tiles":
        needed = 20 * -(-log.height // 8) * -(-log.width // 8)
    elif log.NAME == "matches":
        pixel = log.form.item(matches.PIXEL)  # type: ignore[attr-defined]
        needed = size // pixel * (16 if pixel == 4 else 8) + 4 * (1 + size // 3) + 12 * (size // pixel // 9)
    elif log.NAME == "rice":
        needed = 3 * (size + GROUP) + size // GROUP + log.width + 4 * GROUP
    return -(-needed // 16) * 16


class _Contents(NamedTuple):
    """What a log has besides its lanes."""

    numbers: tuple[int, ...]  # `Log.numbers`
    arrays: list[tuple[int, int]]  # the address and the bytes in use of each of `Log.arrays`


def _contents(log: Any, row: list[int], totals: Any) -> _Contents:
    if log.NAME == "tiles":
        (tile_count, blocks, has_base), widths = memoryview(totals[0]).cast("q"), totals[1]
        sizes = (
            tiles.TILE_BYTES * tile_count,
            widths.tile_bits // 2 * blocks,
            4 * row[tiles.BASE + 1] * has_base,
        )
        return _Contents(
            widths, list(zip((row[tiles.TILES], row[tiles.BLOCKS], row[tiles.BASE]), sizes, strict=True))
        )
    if log.NAME == "matches":
        return _Contents(tuple(log.form.tolist()), [(row[matches.LINKS], 4 * matches.LINK * totals)])
    if log.NAME == "rice":
        key_bytes = ctypes.c_uint32.from_address(row[rice.KEY_ENDS] + 4 * totals).value
        return _Contents((0, 0, 0), [(row[rice.KEYS], key_bytes), (row[rice.KEY_ENDS], 4 * totals + 4)])
    return _Contents((0, 0, 0), [])


@kernel
def _measure(about: np.ndarray, counts: np.ndarray, mask: int, pictures: int, sizes: np.ndarray) -> None:
    """The bytes of each lane's records. A log of `pictures` has them all in one place."""
    for lane in range(len(sizes)):
        if pictures:
            sizes[lane] = own_array(about, matches.LINKS, np.uint32)[
                matches.LINK * (pictures - 1) + matches.END
            ]
        else:
            sizes[lane] = lane_index(about, lane)[counts[lane]] & mask


@inline
def _add(moves: np.ndarray, count: int, source: int, target: int, size: int) -> int:
    """List a move from the host, as part of the one before if it continues that."""
    last = moves[max(count - 1, 0)]
    if count and last[FROM] + last[SIZE] == source and last[TO] + last[SIZE] == target:
        last[SIZE] += size
    elif size:
        moves[count, FROM], moves[count, TO], moves[count, SIZE], moves[count, IS_FROM_HOST] = (
            source,
            target,
            size,
            1,
        )
        return count + 1
    return count


@kernel
def _new_records(
    about: np.ndarray,
    sent: np.ndarray,
    counts: np.ndarray,
    mask: int,
    pictures: tuple[int, int],
    index_at: int,
    index_width: int,
    lanes_at: np.ndarray,
    moves: np.ndarray,
) -> int:
    """List the moves for the frames from `sent` to `counts`, and for that range of `pictures`."""
    count = 0
    for lane in range(len(counts)):
        if counts[lane] <= sent[lane]:
            continue
        index, first = lane_index(about, lane), sent[lane] + (sent[lane] > 0)
        source, target = np.int64(index.ctypes.data) + 4 * first, index_at + 4 * (lane * index_width + first)
        count = _add(moves, count, source, target, 4 * (counts[lane] + 1 - first))
        if about[table.PLACES]:
            places = array_at(about[table.PLACES] + 8 * lane * len(index), len(index), np.int64)
            for frame in range(sent[lane], counts[lane]):
                size = np.int64(index[frame + 1]) - index[frame]
                count = _add(moves, count, places[frame], lanes_at[lane] + index[frame], size)
        elif not pictures[1]:
            begin, end = index[sent[lane]] & mask, index[counts[lane]] & mask
            count = _add(
                moves,
                count,
                about[table.DATA] + lane_start(about, lane) + begin,
                lanes_at[lane] + begin,
                end - begin,
            )
    for number in range(max(pictures[0], 1), pictures[1]):
        links = own_array(about, matches.LINKS, np.uint32)
        begin = np.int64(links[matches.LINK * (number - 1) + matches.END])
        is_open = about[matches.ADDRESSES + 1] > 0
        source = (
            own_array(about, matches.ADDRESSES, np.int64)[number] if is_open else about[table.DATA] + begin
        )
        count = _add(
            moves, count, source, lanes_at[0] + begin, links[matches.LINK * number + matches.END] - begin
        )
    return count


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
        self._backend, self._layout, self._is_open = backend, track.layout, is_open
        self._mask = getattr(track.log, "OFFSET_MASK", 0)
        self._values = (
            values_of(track.layout.scale, track.layout.itemsize) if track.layout.scale else _NO_VALUES
        )
        self._room: _Room | None = None
        self._counts, self._sizes = np.zeros(len(track.log.counts), np.int64), np.zeros(0, np.int64)
        self._extent: Extent | None = None
        self._contents, self._pictures, self._frames = _Contents((), []), 0, -1
        self.row: list[int] = []

    @property
    def block(self) -> Block:
        assert self._room is not None
        return self._room.block

    def catch_up(
        self, log: Any, view: View, extent: Extent, moves: list[np.ndarray], kept: list[object]
    ) -> None:
        """Add to `moves` what brings it up to this moment of its log, unless it is there or further on."""
        if extent == self._extent:
            return
        counts = np.frombuffer(bytearray(extent[0]), np.int64)
        if (frames := int(counts.sum())) <= self._frames:
            return
        contents = _contents(log, view.row.tolist(), extent[1])
        contents.arrays.extend([(0, 0)] * (_ARRAYS - 1 - len(contents.arrays)))
        contents.arrays.append((address_of(self._values), self._values.nbytes))
        pictures = extent[1] if log.NAME == "matches" else 0
        sizes = np.empty(1 if pictures else len(counts), np.int64)
        _measure(view.row, counts, self._mask, pictures, sizes)
        if contents.numbers != self._contents.numbers:  # its ids have grown wider, so all of it has changed
            kept.append(self._room)
            self._room, self._counts, self._pictures, self._frames = None, 0 * counts, 0, 0
            self._contents = _Contents((), [(0, 0)] * _ARRAYS)
        room = self._room
        if room is None or not self._fits(room, counts, sizes, contents):
            room = self._relocate(log, counts, sizes, contents, moves, kept)
        new = np.empty(
            (2 * len(counts) + _ARRAYS + (frames - self._frames) + pictures - self._pictures, 4), np.int64
        )
        count = _new_records(
            view.row,
            self._counts,
            counts,
            self._mask,
            (self._pictures, pictures),
            room.index_at,
            room.index_width,
            room.lanes_at,
            new,
        )
        for (address, size), (_, sent), at in zip(
            contents.arrays, self._contents.arrays, room.arrays_at, strict=False
        ):
            if size > sent:
                new[count], count = (address + sent, at + sent, size - sent, 1), count + 1
        moves.append(new[:count])
        self._extent, self._counts, self._sizes, self._frames = extent, counts, sizes, frames
        self._contents, self._pictures = contents, pictures

    @staticmethod
    def _fits(room: _Room, counts: np.ndarray, sizes: np.ndarray, contents: _Contents) -> bool:
        for number, (_, size) in enumerate(contents.arrays):
            if room.arrays_at[number] + size > room.arrays_at[number + 1]:
                return False
        return counts.max() < room.index_width and not (sizes > room.lane_sizes).any()

    def _relocate(
        self,
        log: Any,
        counts: np.ndarray,
        sizes: np.ndarray,
        contents: _Contents,
        moves: list[np.ndarray],
        kept: list[object],
    ) -> _Room:
        """Take a new block, which for an open log has room to grow, and list the moves from the old one."""
        lanes, width, arrays = len(sizes), int(counts.max()) + 1, [size for _, size in contents.arrays]
        if self._is_open:
            width += width // 2 + max(_LEAST_ROOM // 4 // len(counts), 8)
            sizes = sizes + sizes.max() // 2 + _LEAST_ROOM // lanes
            arrays = [size + size // 2 + _LEAST_ROOM for size in arrays]
        starts = np.concatenate([[0], sizes.cumsum()])
        parts = np.array([0, starts.nbytes, 4 * len(counts) * width, starts[-1], *arrays])
        offsets = (-(-parts // 16) * 16).cumsum()
        block = self._backend.allocate(offsets.item(-1))
        starts_at, index_at, data_at, *arrays_at = (block.address + offsets).tolist()
        room, old = _Room(block, index_at, width, data_at + starts, sizes, arrays_at), self._room
        kept += old, starts
        moves.append(np.array([[address_of(starts), starts_at, starts.nbytes, 1]]))
        if old is not None:
            rows, sent = 4 * np.arange(len(counts)), [size for _, size in self._contents.arrays]
            sources = old.index_at + rows * old.index_width, old.lanes_at[:-1], old.arrays_at[:-1]
            targets, used = (
                (index_at + rows * width, room.lanes_at[:-1], arrays_at[:-1]),
                ((4 * self._counts + 4) * (self._counts > 0), self._sizes, sent),
            )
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
