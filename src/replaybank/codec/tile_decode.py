"""The kernel that draws runs of tiled frames.

Only the first frame of a run is replayed and drawn whole, on a canvas that stays in the first-level cache.
For each later one the changed blocks are drawn over it. The output is only ever written in whole frames.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from replaybank.codec import log
from replaybank.codec.machine import (
    WORD,
    array_at,
    byte_pointer,
    clear,
    copy,
    inline,
    intrinsic,
    kernel,
    load32,
    prefetch,
)
from replaybank.codec.tile_format import BACK_SHIFT, BLANK, MAX_BACK, NARROW_PLACES, OFFSET_MASK

ALIGNMENT = 64  # of the output, as torch aligns its tensors
_LINE = 64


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


@inline
def _fetch_tiles(tiles: int, block: int) -> None:
    for shift in range(0, 64, 16):
        prefetch(tiles + 16 * ((block >> shift) & 0xFFFF))


@inline
def _fetch_ahead(table: np.ndarray, runs: np.ndarray, item: int, size: int, stage: int) -> None:
    """One link in a run's chain of cache misses: its index entries, its key frame's entry, its changes."""
    if not 0 <= item < len(runs) or runs[item, 0, 0] < 0 or table[runs[item, 0, 0], log.CODEC] != log.TILED:
        return
    about, lane, end = table[runs[item, 0, 0]], runs[item, 0, 1], runs[item, 0, 2]
    entries = about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH]
    first = end - size // (about[log.HEIGHT] * about[log.WIDTH])
    if stage == 0:
        prefetch(entries + 4 * first)
        prefetch(entries + 4 * end + 4)
        prefetch(about[log.STARTS] + 8 * lane)
        return
    index = array_at(entries, about[log.INDEX_WIDTH], np.uint32)
    key = first - ((index[first + 1] >> BACK_SHIFT) & MAX_BACK)
    if stage == 1:
        prefetch(entries + 4 * key)
        for offset in range(0, 2 * about[log.PLACES], _LINE):
            prefetch(about[log.BASE] + offset)
        return
    start = about[log.DATA] + array_at(about[log.STARTS], about[log.LANES], np.int64)[lane]
    for address in range(
        start + (index[key] & OFFSET_MASK), start + (index[end] & OFFSET_MASK) + _LINE, _LINE
    ):
        prefetch(address)


@inline
def _draw_run(
    about: np.ndarray,
    lane: int,
    first: int,
    end: int,
    resume: bool,
    out: np.ndarray,
    at: int,
    twin: int,
    twin_first: int,
    grid: np.ndarray,
    canvas: np.ndarray,
) -> bool:
    """Write frames `first` to `end` at `at`, and those from `twin_first` on again at `twin`.

    With `resume`, the canvas holds the last frame before `first` that was not blank. Gives the same of `end`.
    """
    width, places = about[log.WIDTH], about[log.PLACES]
    frame_size = about[log.HEIGHT] * width
    index = array_at(about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH], about[log.INDEX_WIDTH], np.uint32)
    start = array_at(about[log.STARTS], about[log.LANES], np.int64)[lane]
    data = array_at(about[log.DATA], about[log.DATA_SIZE], np.uint8)
    tiles = array_at(about[log.TILES], 16 * about[log.TILE_COUNT], np.uint8)
    blocks = array_at(about[log.BLOCKS], about[log.BLOCK_COUNT], np.int64)
    origins = array_at(about[log.ORIGINS], places, np.uint32)
    step, place_mask = (3, 0xFF) if places <= NARROW_PLACES else (4, 0xFFFF)

    for frame in range(first, end):
        entry = np.int64(index[frame + 1])
        back, stop = (entry >> BACK_SHIFT) & MAX_BACK, start + (entry & OFFSET_MASK)
        if entry & BLANK:
            clear(out, at, frame_size)
        elif resume and back:
            for offset in range(start + (np.int64(index[frame]) & OFFSET_MASK), stop, step):
                change = load32(data, offset)
                _draw(
                    canvas,
                    np.int64(origins[(change >> 16) & place_mask]),
                    width,
                    tiles,
                    blocks[change & 0xFFFF],
                )
            copy(out, at, canvas, 0, frame_size)
        else:
            copy(grid, 0, array_at(about[log.BASE], places, np.uint16), 0, 2 * places)
            for offset in range(start + (np.int64(index[frame - back]) & OFFSET_MASK), stop, step):
                change = load32(data, offset)
                grid[(change >> 16) & place_mask] = change
            # Tight loops keep many more cache misses in flight than drawing would.
            for place in range(places):
                _fetch_tiles(about[log.TILES], blocks[grid[place]])
            for offset in range(stop, start + (np.int64(index[end]) & OFFSET_MASK), step):
                _fetch_tiles(about[log.TILES], blocks[load32(data, offset) & 0xFFFF])
            for place in range(places):
                _draw(canvas, np.int64(origins[place]), width, tiles, blocks[grid[place]])
            copy(out, at, canvas, 0, frame_size)
            resume = True
        if frame >= twin_first:
            copy(
                out,
                twin + (frame - twin_first) * frame_size,
                out if entry & BLANK else canvas,
                at if entry & BLANK else 0,
                frame_size,
            )
        at += frame_size
    return resume


@kernel
def decode(
    table: np.ndarray,
    runs: np.ndarray,
    out: np.ndarray,
    size: int,
    stride: int,
    grid: np.ndarray,
    canvas: np.ndarray,
) -> int:
    """Draw those of `runs` that lie in tiled logs, and give `begin`. `Reader.read` explains the arguments."""
    begin = -np.int64(out.ctypes.data) % ALIGNMENT
    items, sides = runs.shape[0], runs.shape[1]
    for item in range(-3, items):
        for stage in range(3):
            _fetch_ahead(table, runs, item + 3 - stage, size, stage)
        if item < 0:
            continue
        resume, done = False, 0
        for side in range(sides):
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            if number < 0 or table[number, log.CODEC] != log.TILED:
                continue
            frame_size = table[number, log.HEIGHT] * table[number, log.WIDTH]
            depth, at = size // frame_size, begin + side * stride + item * size
            later = runs[item, sides - 1, 2] - end
            joined = side + 1 < sides and runs[item, 1, 0] == number and 0 <= later <= depth
            twin_first = end + later - depth if joined else end
            resume = _draw_run(
                table[number], lane, end - depth + done, end, resume,
                out, at + done * frame_size, at + stride, twin_first, grid, canvas,
            )  # fmt: skip
            resume, done = resume and joined, end - twin_first
    return begin  # type: ignore[return-value]
