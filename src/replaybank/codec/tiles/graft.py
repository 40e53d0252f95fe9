"""The kernel that moves frames from one tile log to another, with no pixel drawn.

Each tile and block of the source is looked up once in the target's dictionaries, and the changes are written
again with the ids found there.
"""

import numpy as np

from replaybank.codec.machine import array_at, copy, inline, kernel, load32, load64, lowest_bit, store32
from replaybank.codec.table import DATA, DATA_SIZE, lane_index, lane_start, own_array
from replaybank.codec.tiles.decode import GRID_STEP, differences
from replaybank.codec.tiles.encode import BLOCKS_USED, TILES_USED, block_id, finish_frame, has_room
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
    TILE_BITS,
    TILE_BYTES,
    TILES,
    WIDTHS,
    tile_ids,
)
from replaybank.codec.tiles.hashing import intern

NO_BLOCK = 0xFFFFFFFF


@inline
def _replay(source: np.ndarray, lane: int, frame: int, is_next: bool, grid: np.ndarray) -> None:
    """Bring `grid` to a frame of the source. If it `is_next`, the grid is that of the frame before."""
    index, widths = lane_index(source, lane), own_array(source, WIDTHS, np.int64)
    data, start = array_at(source[DATA], source[DATA_SIZE], np.uint8), lane_start(source, lane)
    step, bits, back = widths[CHANGE_SIZE], widths[BLOCK_BITS], (index[frame + 1] >> BACK_SHIFT) & MAX_BACK
    first = frame if is_next and back else frame - back
    if not (is_next and back):
        copy(grid, 0, own_array(source, BASE, np.uint32), 0, 4 * source[ORIGINS + 1])
    for offset in range(start + (index[first] & OFFSET_MASK), start + (index[frame + 1] & OFFSET_MASK), step):
        change = load32(data, offset) & ((1 << 8 * step) - 1)
        grid[np.uint64(change >> bits)] = change & ((1 << bits) - 1)


@inline
def _tile(
    tile: int, theirs: np.ndarray, known: np.ndarray, ours: np.ndarray, table: np.ndarray, used: np.ndarray
) -> int:
    if not known[tile]:
        upper, lower = load64(theirs, tile * TILE_BYTES), load64(theirs, tile * TILE_BYTES + 8)
        known[tile] = intern(upper, lower, ours, TILE_BYTES, table, used) + 1
    return np.int64(known[tile]) - 1  # type: ignore[return-value]


@kernel
def graft(
    source: np.ndarray,
    lanes: np.ndarray,
    frames: np.ndarray,
    first: int,
    about: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    tile_table: np.ndarray,
    block_table: np.ndarray,
    grid: np.ndarray,
    replay: np.ndarray,
    known_tiles: np.ndarray,
    known_blocks: np.ndarray,
    their_grids: np.ndarray,
) -> int:
    """Append the source's `frames[first:]` to lane 0, and give the first not written for lack of room.

    `known_tiles` and `known_blocks` have, for each id of the source, one more than ours, or 0. `their_grids`
    has, in the source's ids, its current frame and what `grid` shows; that begins as NO_BLOCK.
    """
    tiles, blocks = own_array(about, TILES, np.uint8), own_array(about, BLOCKS, np.uint8)
    their_tiles, their_blocks = own_array(source, TILES, np.uint8), own_array(source, BLOCKS, np.uint8)
    widths, data = own_array(about, WIDTHS, np.int64), array_at(about[DATA], about[DATA_SIZE], np.uint8)
    step, bits, their_bits = (
        widths[CHANGE_SIZE],
        widths[TILE_BITS],
        own_array(source, WIDTHS, np.int64)[TILE_BITS],
    )
    wanted, shown, index, places = their_grids[0], their_grids[1], lane_index(about, 0), len(grid)
    for i in range(first, len(frames)):
        number = counts[0]
        if not has_room(about, 0, number, totals):
            return i
        _replay(
            source,
            lanes[i],
            frames[i],
            i > 0 and lanes[i] == lanes[i - 1] and frames[i] == frames[i - 1] + 1,
            wanted,
        )
        begin, changed = np.int64(index[number]) & OFFSET_MASK, 0
        back = ((np.int64(index[number]) >> BACK_SHIFT) & MAX_BACK) + 1 if number else 0
        counts[0] = number + 1
        if lane_index(source, lanes[i])[frames[i] + 1] & BLANK:
            if back <= MAX_BACK:
                index[number + 1] = begin | (back << BACK_SHIFT) | BLANK
                continue
            for place in range(places):  # it has to be a key frame
                grid[place], shown[place] = 0, NO_BLOCK
        else:
            for group in range(0, places, GRID_STEP):
                differing = differences(wanted, shown, group)
                while differing:
                    place = group + lowest_bit(differing)
                    differing &= differing - 1
                    shown[place] = theirs = np.int64(wanted[place])
                    if not known_blocks[theirs]:
                        ids, top, bottom = tile_ids(their_blocks, their_bits, theirs), 0, 0
                        for corner in range(4):
                            tile = _tile(
                                ids[corner], their_tiles, known_tiles, tiles, tile_table, totals[TILES_USED:]
                            )
                            top |= (corner < 2) * tile << bits * (corner & 1)
                            bottom |= (corner >= 2) * tile << bits * (corner & 1)
                        known_blocks[theirs] = (
                            block_id(top, bottom, blocks, bits, block_table, totals[BLOCKS_USED:]) + 1
                        )
                    block = np.int64(known_blocks[theirs]) - 1
                    store32(data, begin + changed * step, block | (place << widths[BLOCK_BITS]))
                    changed += block != grid[place]
                    grid[place] = block
        finish_frame(about, 0, number, back, changed, grid, totals, replay)
    return len(frames)
