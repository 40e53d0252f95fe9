"""The kernel that turns frames into changes, and the steps that it shares with `graft`."""

import numpy as np

from replaybank.codec.machine import array_at, copy, equal, inline, kernel, load64, store32
from replaybank.codec.table import DATA, DATA_SIZE, INDEX_WIDTH, WIDTH, lane_index, lane_start, own_array
from replaybank.codec.tiles.format import (
    BACK_SHIFT,
    BASE,
    BLANK,
    BLOCK_BITS,
    BLOCKS,
    CHANGE_SIZE,
    MAX_BACK,
    OFFSET_MASK,
    ORIGINS,
    SIDE,
    TILE_BITS,
    TILE_BYTES,
    TILES,
    WIDTHS,
    tile_ids,
)
from replaybank.codec.tiles.hashing import intern

TILES_USED, BLOCKS_USED, HAS_BASE = range(3)  # the entries of `totals`
NO_KEY_YET = 1 << 40  # a replay so long that the next frame must be a key frame

# Size against speed. A key frame costs extra changes once, and shortens the replay at every read. One is
# written when the replay is this many times the extra changes, plus this many.
REPLAY_PER_EXTRA, FREE_REPLAY = 12, 64
_LOW = 0xFFFFFFFF


@inline
def _tile(upper: int, lower: int, before: int, tiles: np.ndarray, table: np.ndarray, used: np.ndarray) -> int:
    """A tile's id. Often it is `before`, the one in its place in the last frame, and needs no search."""
    if load64(tiles, before * TILE_BYTES) == upper and load64(tiles, before * TILE_BYTES + 8) == lower:
        return before
    return intern(upper, lower, tiles, TILE_BYTES, table, used)


@inline
def _tile_pair(
    frames: np.ndarray,
    at: int,
    width: int,
    before: tuple[int, int],
    tiles: np.ndarray,
    bits: int,
    table: np.ndarray,
    used: np.ndarray,
) -> int:
    """The ids of the two tiles in four rows of a block."""
    a, b = load64(frames, at), load64(frames, at + width)
    c, d = load64(frames, at + 2 * width), load64(frames, at + 3 * width)
    left = _tile((a & _LOW) | (b << 32), (c & _LOW) | (d << 32), before[0], tiles, table, used)
    upper, lower = ((a >> 32) & _LOW) | (b & ~_LOW), ((c >> 32) & _LOW) | (d & ~_LOW)
    return left | (_tile(upper, lower, before[1], tiles, table, used) << bits)


@inline
def block_id(
    top: int, bottom: int, blocks: np.ndarray, bits: int, table: np.ndarray, used: np.ndarray
) -> int:
    """The id of the block with these two pairs of tile ids."""
    front, rear = top | (bottom << 2 * bits), (top >> (4 * bits - 64)) | (bottom << (64 - 2 * bits))
    return intern(front, rear, blocks, bits // 2, table, used)


@inline
def has_room(about: np.ndarray, lane: int, number: int, totals: np.ndarray) -> bool:
    """Whether frame `number` of the lane fits, even if all of it is new."""
    widths, places = own_array(about, WIDTHS, np.int64), about[ORIGINS + 1]
    end = (lane_index(about, lane)[number] & OFFSET_MASK) + places * widths[CHANGE_SIZE]
    return (
        number + 1 < about[INDEX_WIDTH]
        and end <= OFFSET_MASK
        and lane_start(about, lane) + end < lane_start(about, lane + 1)
        and about[TILES + 1] >= (totals[TILES_USED] + 4 * places) * TILE_BYTES
        and about[BLOCKS + 1] >= (totals[BLOCKS_USED] + places) * (widths[TILE_BITS] // 2)
    )


@inline
def finish_frame(
    about: np.ndarray,
    lane: int,
    number: int,
    back: int,
    changed: int,
    grid: np.ndarray,
    totals: np.ndarray,
    replay: np.ndarray,
) -> None:
    """Index a frame whose `changed` changes have been written, or write it again as a key frame."""
    base, widths = own_array(about, BASE, np.uint32), own_array(about, WIDTHS, np.int64)
    index, data = lane_index(about, lane), array_at(about[DATA], about[DATA_SIZE], np.uint8)
    begin, step, places = np.int64(index[number]) & OFFSET_MASK, widths[CHANGE_SIZE], len(base)
    if not totals[HAS_BASE]:
        totals[HAS_BASE] = 1
        copy(base, 0, grid, 0, 4 * places)
    extra = -changed
    for place in range(places):
        extra += grid[place] != base[place]
    if extra < 0 or back > MAX_BACK or replay[lane] >= REPLAY_PER_EXTRA * extra + FREE_REPLAY:
        back = changed = replay[lane] = 0
        out = lane_start(about, lane) + begin
        for place in range(places):
            if grid[place] != base[place]:
                store32(data, out + changed * step, np.int64(grid[place]) | (place << widths[BLOCK_BITS]))
                changed += 1
    else:
        replay[lane] += changed
    index[number + 1] = (begin + changed * step) | (back << BACK_SHIFT)


@kernel
def encode(
    frames: np.ndarray,
    lanes: np.ndarray,
    first: int,
    count: int,
    about: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    tile_table: np.ndarray,
    block_table: np.ndarray,
    last_frames: np.ndarray,
    grids: np.ndarray,
    replay: np.ndarray,
) -> int:
    """Append `frames[first:count]`, and give the first that was not written for lack of room."""
    tiles, blocks = own_array(about, TILES, np.uint8), own_array(about, BLOCKS, np.uint8)
    origins = own_array(about, ORIGINS, np.uint32)
    widths, data = own_array(about, WIDTHS, np.int64), array_at(about[DATA], about[DATA_SIZE], np.uint8)
    size, places, width = frames.shape[1], len(origins), about[WIDTH]
    step, block_bits, bits = widths[CHANGE_SIZE], widths[BLOCK_BITS], widths[TILE_BITS]
    tiles_used, blocks_used = totals[TILES_USED:], totals[BLOCKS_USED:]
    for i in range(first, count):
        lane, at = lanes[i], i * size
        number, index = counts[lane], lane_index(about, lane)
        entry = np.int64(index[number])
        begin = entry & OFFSET_MASK
        out = lane_start(about, lane) + begin
        if not has_room(about, lane, number, totals):
            return i
        back = ((entry >> BACK_SHIFT) & MAX_BACK) + 1 if number else 0
        if back <= MAX_BACK and frames[i, 0] == 0 and equal(frames, at, frames, at + 1, size - 1):
            index[number + 1] = begin | (back << BACK_SHIFT) | BLANK
            counts[lane] = number + 1
            continue

        grid, changed = grids[lane], 0
        for place in range(places):
            origin = np.int64(origins[place])
            differs = 0
            for row in range(SIDE):
                offset = origin + row * width
                differs |= load64(frames, at + offset) ^ load64(last_frames, lane * size + offset)
            if differs == 0:
                continue
            old, origin = tile_ids(blocks, bits, np.int64(grid[place])), at + origin
            top = _tile_pair(frames, origin, width, old[:2], tiles, bits, tile_table, tiles_used)
            bottom = _tile_pair(
                frames, origin + 4 * width, width, old[2:], tiles, bits, tile_table, tiles_used
            )
            grid[place] = block = block_id(top, bottom, blocks, bits, block_table, blocks_used)
            store32(data, out + changed * step, block | (place << block_bits))
            changed += 1
        copy(last_frames, lane * size, frames, at, size)
        finish_frame(about, lane, number, back, changed, grid, totals, replay)
        counts[lane] = number + 1
    return count
