"""A tile log's words on the device, kept up to date as the log grows."""

import numpy as np

from replaybank.codec.machine import kernel, load32
from replaybank.codec.tile_encode import BLOCKS_USED, HAS_BASE, TILES_USED
from replaybank.codec.tile_format import OFFSET_MASK, change_size
from replaybank.codec.tiles import TileLog
from replaybank.storage.device.pool import ROW, Pool, whole_rows
from replaybank.storage.device.transfer import upload

# The parts of a copy, in order. Each lane is a part, and every part only ever grows at its end. A tile is a
# word for each of its rows, a block one for each tile id, and a change is `place << 16 | block`.
TILES, BLOCKS, BASE, LANES = range(4)
_SPARE = 16 * ROW


@kernel
def _measure(
    totals: np.ndarray, places: int, counts: np.ndarray, index: np.ndarray, step: int, sizes: np.ndarray
) -> None:
    sizes[TILES], sizes[BLOCKS] = ROW * totals[TILES_USED], ROW * totals[BLOCKS_USED]
    sizes[BASE] = places if totals[HAS_BASE] else 0
    for lane in range(len(counts)):
        sizes[LANES + lane] = (index[lane, counts[lane]] & OFFSET_MASK) // step


@kernel
def _collect(
    tiles: np.ndarray,
    blocks: np.ndarray,
    base: np.ndarray,
    data: np.ndarray,
    lane_starts: np.ndarray,
    step: int,
    starts: np.ndarray,
    sent: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill two rows: where each word from `sent` to `sizes` goes in the region, and the word."""
    count = 0
    for part in range(len(sizes)):
        for at in range(sent[part], sizes[part]):
            out[0, count] = starts[part] + at
            if part == TILES:
                out[1, count] = tiles[at // ROW, at % ROW]
            elif part == BLOCKS:
                out[1, count] = blocks[at // ROW, at % ROW]
            elif part == BASE:
                out[1, count] = base[at]
            else:
                out[1, count] = load32(data, lane_starts[part - LANES] + at * step) & ((1 << 8 * step) - 1)
            count += 1


def part_sizes(log: TileLog) -> np.ndarray:
    """The words in each part."""
    sizes = np.empty(LANES + len(log.counts), np.int64)
    _measure(log.totals, len(log.base), log.counts, log.index, change_size(len(log.base)), sizes)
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
        _collect(
            log.tiles.view(np.int32), log.blocks.view(np.uint16), log.base, log.data, log.starts,
            change_size(len(log.base)), self.starts, self._sent, sizes, out,
        )  # fmt: skip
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
