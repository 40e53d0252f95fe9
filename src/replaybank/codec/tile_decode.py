"""The kernel that draws runs of tiled frames.

Frames are drawn on one canvas, which stays in the first-level cache, and copied from it to the output. Only
the blocks that differ from what it shows are drawn: a frame's own changes within a run, and between two runs
from one log everything but their common background.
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
_USUAL_DEPTH = 4  # only a guess at what to prefetch
# What the canvas holds: no frame of this log, some frame of it, or the lane's last that was not blank.
_NOTHING, _SOME_FRAME, _FRAME_BEFORE = range(3)


@intrinsic
def _draw_pair(typing: Any, out: Any, at: Any, width: Any, tiles: Any, left: Any, right: Any) -> Any:
    """Draw two tiles side by side: two vector loads, two shuffles, and one store for each row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = ir.VectorType(ir.IntType(32), 4)
        pair = []
        for tile in args[4:]:
            source = byte_pointer(context, builder, tiles, args[3], builder.mul(tile, WORD(16)), WORD(16))
            pair.append(builder.load(builder.bitcast(source, rows.as_pointer()), align=1))
        for top in (0, 2):
            joined = builder.shuffle_vector(*pair, rows([top, top + 4, top + 1, top + 5]))
            joined = builder.bitcast(
                joined, ir.VectorType(ir.DoubleType(), 2)
            )  # only moved, never computed on
            for half in range(2):
                offset = builder.add(args[1], builder.mul(args[2], WORD(top + half)))
                target = byte_pointer(context, builder, out, args[0], offset, WORD(8))
                row = builder.extract_element(joined, WORD(half))
                builder.store(row, builder.bitcast(target, row.type.as_pointer()), align=1)

    return types.void(out, types.int64, types.int64, tiles, types.int64, types.int64), emit


@inline
def _draw(out: np.ndarray, at: int, width: int, tiles: np.ndarray, block: int) -> None:
    _draw_pair(out, at, width, tiles, block & 0xFFFF, (block >> 16) & 0xFFFF)
    _draw_pair(out, at + 4 * width, width, tiles, (block >> 32) & 0xFFFF, (block >> 48) & 0xFFFF)


@intrinsic
def _move_line(typing: Any, out: Any, at: Any, canvas: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        target = byte_pointer(context, builder, out, args[0], args[1], WORD(_LINE))
        source = byte_pointer(context, builder, canvas, args[2], args[3], WORD(_LINE))
        builder.store(
            builder.load(builder.bitcast(source, line), align=1), builder.bitcast(target, line), align=1
        )

    return types.void(out, types.int64, canvas, types.int64), emit


@inline
def _put(out: np.ndarray, at: int, canvas: np.ndarray, size: int) -> None:
    """Copy the canvas in whole cache lines of the output. For a few KB this beats memcpy by a quarter."""
    _move_line(out, at, canvas, 0)
    for offset in range(-(np.int64(out.ctypes.data) + at) % _LINE, size - _LINE, _LINE):
        _move_line(out, at + offset, canvas, offset)
    _move_line(out, at + size - _LINE, canvas, size - _LINE)


@inline
def _fetch_tiles(tiles: int, block: int) -> None:
    for shift in range(0, 64, 16):
        prefetch(tiles + 16 * ((block >> shift) & 0xFFFF))


@inline
def _fetch_ahead(table: np.ndarray, run: np.ndarray, stage: int) -> None:
    """One link in a run's chain of cache misses: its index entries, its key frame's entry, its changes."""
    if run[0] < 0 or table[run[0], log.CODEC] != log.TILED:
        return
    about, lane, end = table[run[0]], run[1], run[2]
    entries = about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH]
    first = max(end - _USUAL_DEPTH, 0)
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
    begin, stop = start + (index[key] & OFFSET_MASK), start + (index[end] & OFFSET_MASK)
    for address in range(begin, stop + _LINE, _LINE):
        prefetch(address)


@inline
def _show(
    about: np.ndarray, lane: int, frame: int, end: int, holds: int, grids: np.ndarray, canvas: np.ndarray
) -> None:
    """Bring the canvas to `frame`, which is not blank, of a run that goes on until `end`."""
    width, places = about[log.WIDTH], about[log.PLACES]
    index = array_at(about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH], about[log.INDEX_WIDTH], np.uint32)
    start = array_at(about[log.STARTS], about[log.LANES], np.int64)[lane]
    data = array_at(about[log.DATA], about[log.DATA_SIZE], np.uint8)
    tiles = array_at(about[log.TILES], 16 * about[log.TILE_COUNT], np.uint8)
    blocks = array_at(about[log.BLOCKS], about[log.BLOCK_COUNT], np.int64)
    origins = array_at(about[log.ORIGINS], places, np.uint32)
    shown, wanted, stale = grids[0], grids[1], grids[2]
    step, place_mask = (3, 0xFF) if places <= NARROW_PLACES else (4, 0xFFFF)
    back, stop = (index[frame + 1] >> BACK_SHIFT) & MAX_BACK, start + (index[frame + 1] & OFFSET_MASK)

    if holds == _FRAME_BEFORE and back:
        for offset in range(start + (index[frame] & OFFSET_MASK), stop, step):
            change = load32(data, offset)
            place = (change >> 16) & place_mask
            shown[place] = change
            _draw(canvas, np.int64(origins[place]), width, tiles, blocks[change & 0xFFFF])
        return

    copy(wanted, 0, array_at(about[log.BASE], places, np.uint16), 0, 2 * places)
    for offset in range(start + (index[frame - back] & OFFSET_MASK), stop, step):
        change = load32(data, offset)
        wanted[(change >> 16) & place_mask] = change
    count = np.uint64(0)
    for place in range(places):
        stale[count] = place
        count += np.uint64((wanted[place] != shown[place]) | (holds == _NOTHING))
    copy(shown, 0, wanted, 0, 2 * places)
    # Tight loops keep many more cache misses in flight than drawing would.
    for place in stale[:count]:
        _fetch_tiles(about[log.TILES], blocks[wanted[place]])
    for offset in range(stop, start + (index[end] & OFFSET_MASK), step):
        _fetch_tiles(about[log.TILES], blocks[load32(data, offset) & 0xFFFF])
    for place in stale[:count]:
        _draw(canvas, np.int64(origins[place]), width, tiles, blocks[wanted[place]])


@kernel
def decode(
    table: np.ndarray,
    runs: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    size: int,
    stride: int,
    grids: np.ndarray,
    canvas: np.ndarray,
) -> int:
    """Draw those of `runs` that lie in tiled logs, and give `begin`. `Reader.read` explains the arguments."""
    begin = -np.int64(out.ctypes.data) % ALIGNMENT
    items, sides, on_canvas = runs.shape[0], runs.shape[1], -1
    for turn in range(-3, items):
        for stage in range(3):
            if 0 <= turn + 3 - stage < items:
                _fetch_ahead(table, runs[order[turn + 3 - stage], 0], stage)
        if turn < 0:
            continue
        item, side = order[turn], 0
        while side < sides:
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            at, side = begin + side * stride + item * size, side + 1
            if number < 0 or table[number, log.CODEC] != log.TILED:
                continue
            about = table[number]
            index = array_at(
                about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH], about[log.INDEX_WIDTH], np.uint32
            )
            frame_size = about[log.HEIGHT] * about[log.WIDTH]
            depth, lag, targets = size // frame_size, 0, 1
            if side < sides and runs[item, side, 0] == number and 0 <= runs[item, side, 2] - end <= depth:
                lag, targets, side = runs[item, side, 2] - end, 2, side + 1  # both sides in one pass
            holds = _SOME_FRAME if number == on_canvas else _NOTHING
            for position in range(depth + lag):
                frame = end - depth + position
                blank = index[frame + 1] & BLANK
                if not blank:
                    _show(about, lane, frame, end + lag, holds, grids, canvas)
                    holds, on_canvas = _FRAME_BEFORE, number
                for target in range(targets):
                    slot = position - target * lag
                    if not 0 <= slot < depth:
                        continue
                    if blank:
                        clear(out, at + target * stride + slot * frame_size, frame_size)
                    else:
                        _put(out, at + target * stride + slot * frame_size, canvas, frame_size)
    return begin  # type: ignore[return-value]
