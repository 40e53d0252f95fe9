"""A tile log's words on the device, kept up to date as the log grows."""

import numpy as np

from replaybank.codec.machine import array_at, kernel, load32
from replaybank.codec.table import DATA, DATA_SIZE, lane_index, lane_start, own_array
from replaybank.codec.tiles import format as tile_format
from replaybank.codec.tiles.encode import BLOCKS_USED, HAS_BASE, TILES_USED
from replaybank.codec.tiles.format import OFFSET_MASK, Widths
from replaybank.codec.tiles.log import TileLog
from replaybank.storage.device.pool import ROW, Pool, whole_rows
from replaybank.storage.device.transfer import upload

# The parts of a copy, in order. Each lane is a part, and every part only ever grows at its end. A tile is a
# word for each of its rows, a block one for each tile id, and a change is as wide as it can be, whatever
# it is on the host.
TILES, BLOCKS, BASE, LANES = range(4)
_SPARE = 16 * ROW


def block_bits(places: int) -> int:
    """The bits of a block id in a change on the device."""
    return Widths.fitting(places, 4).block_bits


@kernel
def _measure(about: np.ndarray, totals: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> None:
    step = own_array(about, tile_format.WIDTHS, np.int64)[tile_format.CHANGE_SIZE]
    sizes[TILES], sizes[BLOCKS] = ROW * totals[TILES_USED], ROW * totals[BLOCKS_USED]
    sizes[BASE] = len(own_array(about, tile_format.BASE, np.uint32)) if totals[HAS_BASE] else 0
    for lane in range(len(counts)):
        sizes[LANES + lane] = (lane_index(about, lane)[counts[lane]] & OFFSET_MASK) // step


@kernel
def _collect(
    about: np.ndarray,
    wide_bits: int,
    starts: np.ndarray,
    sent: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill two rows: where each word from `sent` to `sizes` goes in the region, and the word."""
    tiles, blocks = (
        own_array(about, tile_format.TILES, np.uint8),
        own_array(about, tile_format.BLOCKS, np.uint8),
    )
    data, widths = (
        array_at(about[DATA], about[DATA_SIZE], np.uint8),
        own_array(about, tile_format.WIDTHS, np.int64),
    )
    step, bits, count = widths[tile_format.CHANGE_SIZE], widths[tile_format.BLOCK_BITS], 0
    for part in range(len(sizes)):
        for at in range(sent[part], sizes[part]):
            out[0, count] = starts[part] + at
            if part == TILES:
                out[1, count] = load32(tiles, 4 * at)
            elif part == BLOCKS:
                out[1, count] = tile_format.tile_ids(blocks, widths[tile_format.TILE_BITS], at // ROW)[
                    at % ROW
                ]
            elif part == BASE:
                out[1, count] = own_array(about, tile_format.BASE, np.uint32)[at]
            else:
                change = load32(data, lane_start(about, part - LANES) + at * step) & ((1 << 8 * step) - 1)
                out[1, count] = (change >> bits) << wide_bits | change & ((1 << bits) - 1)
            count += 1


def part_sizes(log: TileLog) -> np.ndarray:
    """The words in each part."""
    sizes = np.empty(LANES + len(log.counts), np.int64)
    _measure(log.view.row, log.totals, log.counts, sizes)
    return sizes


class LogCopy:
    """Owns a region of the pool, but not the log, which the store must be free to let go."""

    def __init__(self, pool: Pool, log: TileLog) -> None:
        self._pool, sizes = pool, part_sizes(log)
        self._sent, self._room = np.zeros_like(sizes), sizes  # most logs are closed, and need no more
        self.starts = np.cumsum(sizes) - sizes
        self.region = pool.take(int(sizes.sum()))
        words = self._new_words(log, sizes)[1]
        pool[self.region][: len(words)] = upload(words, pool.words.device)

    def _new_words(self, log: TileLog, sizes: np.ndarray) -> np.ndarray:
        out = np.empty((2, (sizes - self._sent).sum()), np.int32)
        _collect(log.view.row, block_bits(len(log.base)), self.starts, self._sent, sizes, out)
        self._sent = sizes
        return out

    def catch_up(self, log: TileLog) -> bool:
        """Send what the log has gained, in one transfer. True if any address in the pool may have changed."""
        sizes = part_sizes(log)
        if outgrown := bool((sizes > self._room).any()):
            self._move(np.array([whole_rows(size + size // 2 + _SPARE) for size in sizes.tolist()]))
        if (new := self._new_words(log, sizes)).size:
            offsets, words = upload(new, self._pool.words.device)
            self._pool[self.region].index_copy_(0, offsets.long(), words)
        return outgrown

    def _move(self, room: np.ndarray) -> None:
        region, starts = self._pool.take(int(room.sum())), np.cumsum(room) - room
        source, target = self._pool[self.region], self._pool[region]
        for at, to, size in zip(self.starts.tolist(), starts.tolist(), self._sent.tolist(), strict=True):
            target[to : to + size] = source[at : at + size]
        self._pool.free(self.region)
        self.region, self.starts, self._room = region, starts, room
