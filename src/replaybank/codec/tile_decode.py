"""The kernel that draws runs of tiled frames.

Only the first frame of a run is replayed and drawn whole. Each later one is a copy of the frame before,
still in the first-level cache, with its changed blocks drawn over it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from replaybank.codec import log
from replaybank.codec.machine import WORD, array_at, byte_pointer, clear, copy, inline, kernel, load32
from replaybank.codec.tile_format import BACK_SHIFT, BLANK, MAX_BACK, NARROW_PLACES, OFFSET_MASK


@intrinsic
def _draw_pair(typing: Any, out: Any, at: Any, width: Any, tiles: Any, left: Any, right: Any) -> Any:
    """Draw two tiles side by side: two vector loads, two shuffles, and one store for each row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = ir.VectorType(ir.IntType(32), 4)
        pair = []
        for tile in args[4:]:
            source = byte_pointer(context, builder, tiles, args[3], builder.mul(tile, WORD(16)), WORD(16))
            pair.append(builder.load(builder.bitcast(source, rows.as_pointer()), align=1))
        for row in range(4):
            joined = builder.shuffle_vector(*pair, ir.VectorType(ir.IntType(32), 2)([row, row + 4]))
            offset = builder.add(args[1], builder.mul(args[2], WORD(row)))
            target = byte_pointer(context, builder, out, args[0], offset, WORD(8))
            builder.store(joined, builder.bitcast(target, joined.type.as_pointer()), align=1)

    return types.void(out, types.int64, types.int64, tiles, types.int64, types.int64), emit


@inline
def _draw(out: np.ndarray, at: int, width: int, tiles: np.ndarray, block: int) -> None:
    _draw_pair(out, at, width, tiles, block & 0xFFFF, (block >> 16) & 0xFFFF)
    _draw_pair(out, at + 4 * width, width, tiles, (block >> 32) & 0xFFFF, (block >> 48) & 0xFFFF)


@kernel
def decode(
    table: np.ndarray, runs: np.ndarray, out: np.ndarray, size: int, stride: int, grid: np.ndarray
) -> None:
    """Draw those of `runs` that lie in tiled logs. `reader.Reader.read` explains the arguments."""
    for item in range(runs.shape[0]):
        drawn = -1  # where in `out` the latest frame that is not blank stands
        for side in range(runs.shape[1]):
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            if number < 0 or table[number, log.CODEC] != log.TILED:
                continue
            about = table[number]
            width, places = about[log.WIDTH], about[log.PLACES]
            frame_size = about[log.HEIGHT] * width
            index = array_at(
                about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH], about[log.INDEX_WIDTH], np.uint32
            )
            start = array_at(about[log.STARTS], about[log.LANES], np.int64)[lane]
            data = array_at(about[log.DATA], about[log.DATA_SIZE], np.uint8)
            tiles = array_at(about[log.TILES], 16 * about[log.TILE_COUNT], np.uint8)
            blocks = array_at(about[log.BLOCKS], about[log.BLOCK_COUNT], np.int64)
            origins = array_at(about[log.ORIGINS], places, np.uint32)
            step, place_mask = (3, 0xFF) if places <= NARROW_PLACES else (4, 0xFFFF)

            at, first = side * stride + item * size, end - size // frame_size
            shared = runs[item, 0, 2] - first
            if side and runs[item, 0, 0] == number and shared >= 0 and end >= runs[item, 0, 2]:
                copy(out, at, out, (item + 1) * size - shared * frame_size, shared * frame_size)
                at, first = at + shared * frame_size, first + shared
            else:
                drawn = -1
            for frame in range(first, end):
                entry = np.int64(index[frame + 1])
                back, stop = (entry >> BACK_SHIFT) & MAX_BACK, start + (entry & OFFSET_MASK)
                if entry & BLANK:
                    clear(out, at, frame_size)
                elif drawn >= 0 and back:
                    copy(out, at, out, drawn, frame_size)
                    for offset in range(start + (np.int64(index[frame]) & OFFSET_MASK), stop, step):
                        change = load32(data, offset)
                        origin = np.int64(origins[(change >> 16) & place_mask])
                        _draw(out, at + origin, width, tiles, blocks[change & 0xFFFF])
                    drawn = at
                else:
                    copy(grid, 0, array_at(about[log.BASE], places, np.uint16), 0, 2 * places)
                    for offset in range(start + (np.int64(index[frame - back]) & OFFSET_MASK), stop, step):
                        change = load32(data, offset)
                        grid[(change >> 16) & place_mask] = change
                    for place in range(places):
                        _draw(out, at + np.int64(origins[place]), width, tiles, blocks[grid[place]])
                    drawn = at
                at += frame_size
