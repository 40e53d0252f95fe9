"""Kernels that turn frames into changes, and keep the dictionaries of tiles and blocks."""

import numpy as np

from replaybank.codec.machine import copy, equal, inline, kernel, load64, store32
from replaybank.codec.tile_format import (
    BACK_SHIFT,
    BLANK,
    MAX_BACK,
    MAX_IDS,
    NARROW_PLACES,
    OFFSET_MASK,
    SIDE,
)

TILES_USED, BLOCKS_USED, HAS_BASE = range(3)  # the entries of `totals`
FULL = -1
NO_KEY_YET = 1 << 40  # a replay so long that the next frame must be a key frame

# A key frame costs extra changes once, and saves replaying at every read. One is written when the replay
# has grown to this many times the extra cost, which bounds the key frames' share of the bytes.
_REPLAY_PER_EXTRA, _FREE_REPLAY = 12, 64
_LOW = 0xFFFFFFFF
_MIX_A, _MIX_B = -0x61C8864680B583EB, 0x2545F4914F6CDD1D


@inline
def _slot(low: int, high: int, table: np.ndarray) -> int:
    mixed = (low ^ (low >> 31)) * _MIX_A + high
    return (((mixed ^ (mixed >> 31)) * _MIX_B) >> 40) & (len(table) - 1)


@inline
def _intern(low: int, high: int, words: np.ndarray, table: np.ndarray, totals: np.ndarray, which: int) -> int:
    """The id of a tile (two words) or a block (one), added if it is new. `table` is never full."""
    if low | high == 0:
        return 0
    slot = _slot(low, high, table)
    while table[slot] != 0:
        found = table[slot]
        if words[found, 0] == low and (which == BLOCKS_USED or words[found, 1] == high):
            return found
        slot = (slot + 1) & (len(table) - 1)
    new = totals[which]
    if new == MAX_IDS:
        return FULL
    words[new, 0] = low
    if which == TILES_USED:
        words[new, 1] = high
    table[slot] = new
    totals[which] = new + 1
    return new


@kernel
def fill_table(words: np.ndarray, used: int, table: np.ndarray) -> None:
    """Index the first `used` tiles or blocks in an empty hash table."""
    for entry in range(1, used):
        slot = _slot(words[entry, 0], words[entry, 1] if words.shape[1] == 2 else 0, table)
        while table[slot] != 0:
            slot = (slot + 1) & (len(table) - 1)
        table[slot] = entry


@inline
def _tile_pair(
    frames: np.ndarray, at: int, width: int, tiles: np.ndarray, table: np.ndarray, totals: np.ndarray
) -> int:
    """The ids of the two tiles in four rows of a block, as 32 bits; negative when the dictionary is full."""
    a, b = load64(frames, at), load64(frames, at + width)
    c, d = load64(frames, at + 2 * width), load64(frames, at + 3 * width)
    left = _intern((a & _LOW) | (b << 32), (c & _LOW) | (d << 32), tiles, table, totals, TILES_USED)
    upper, lower = ((a >> 32) & _LOW) | (b & ~_LOW), ((c >> 32) & _LOW) | (d & ~_LOW)
    return left | (_intern(upper, lower, tiles, table, totals, TILES_USED) << 16)


@kernel
def encode(
    frames: np.ndarray,
    lanes: np.ndarray,
    first: int,
    count: int,
    width: int,
    origins: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    index: np.ndarray,
    data: np.ndarray,
    tiles: np.ndarray,
    blocks: np.ndarray,
    base: np.ndarray,
    tile_table: np.ndarray,
    block_table: np.ndarray,
    totals: np.ndarray,
    last_frames: np.ndarray,
    grids: np.ndarray,
    replay: np.ndarray,
) -> int:
    """Append `frames[first:count]`. Gives FULL, or the first frame not written for lack of room."""
    size, places = frames.shape[1], len(origins)
    step = 3 if places <= NARROW_PLACES else 4
    for i in range(first, count):
        lane, at = lanes[i], i * size
        number = counts[lane]
        entry = np.int64(index[lane, number])
        begin = entry & OFFSET_MASK
        if begin + places * step > OFFSET_MASK:
            return FULL
        if (
            number + 1 >= index.shape[1]
            or starts[lane] + begin + places * step >= starts[lane + 1]
            or len(tiles) < min(totals[TILES_USED] + 4 * places, MAX_IDS)
            or len(blocks) < min(totals[BLOCKS_USED] + places, MAX_IDS)
        ):
            return i
        back = ((entry >> BACK_SHIFT) & MAX_BACK) + 1 if number else 0
        if back <= MAX_BACK and frames[i, 0] == 0 and equal(frames, at, frames, at + 1, size - 1):
            index[lane, number + 1] = begin | (back << BACK_SHIFT) | BLANK
            counts[lane] = number + 1
            continue

        grid, out, changed = grids[lane], starts[lane] + begin, 0
        for place in range(places):
            origin = np.int64(origins[place])
            differs = 0
            for row in range(SIDE):
                offset = origin + row * width
                differs |= load64(frames, at + offset) ^ load64(last_frames, lane * size + offset)
            if differs == 0:
                continue
            top = _tile_pair(frames, at + origin, width, tiles, tile_table, totals)
            bottom = _tile_pair(frames, at + origin + 4 * width, width, tiles, tile_table, totals)
            if top | bottom < 0:
                return FULL
            block = _intern(top | (bottom << 32), 0, blocks, block_table, totals, BLOCKS_USED)
            if block == FULL:
                return FULL
            grid[place] = block
            store32(data, out + changed * step, block | (place << 16))
            changed += 1
        copy(last_frames, lane * size, frames, at, size)

        if not totals[HAS_BASE]:
            totals[HAS_BASE] = 1
            copy(base, 0, grid, 0, 2 * places)
        extra = -changed
        for place in range(places):
            extra += grid[place] != base[place]
        if extra < 0 or back > MAX_BACK or replay[lane] >= _REPLAY_PER_EXTRA * extra + _FREE_REPLAY:
            back = changed = replay[lane] = 0
            for place in range(places):
                if grid[place] != base[place]:
                    store32(data, out + changed * step, np.int64(grid[place]) | (place << 16))
                    changed += 1
        else:
            replay[lane] += changed
        index[lane, number + 1] = (begin + changed * step) | (back << BACK_SHIFT)
        counts[lane] = number + 1
    return count
