"""The kernel that draws runs of tiled frames.

Frames are drawn on one canvas, which stays in the first-level cache, and copied from it to the output. Only
the blocks that differ from what it shows are drawn: a frame's own changes within a run, and between two runs
from one log everything but their common background.

Writing the output waits on memory, and drawing does not. So that the two overlap, every loop over blocks
also fetches a line of the output to come. Fetching them all in one loop would only move the wait.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from replaybank.codec.machine import (
    WORD,
    array_at,
    clear,
    copy,
    inline,
    intrinsic,
    kernel,
    load32,
    lowest_bit,
    pointer_to,
    prefetch,
)
from replaybank.codec.table import (
    CODEC,
    DATA,
    DATA_SIZE,
    HEIGHT,
    INDEX,
    INDEX_WIDTH,
    STARTS,
    WIDTH,
    lane_index,
    lane_start,
    own_array,
)
from replaybank.codec.tiles.format import (
    BACK_SHIFT,
    BASE,
    BLANK,
    BLOCK_BITS,
    BLOCKS,
    CHANGE_SIZE,
    MAX_BACK,
    NARROW_BITS,
    OFFSET_MASK,
    ORIGINS,
    TILE_BITS,
    TILES,
    WIDTHS,
    tile_ids,
)

_LINE = 64
_LEAD = 3072  # how far ahead of a copy its target is fetched
GRID_STEP = 64  # places compared at once; the rows of `grids` are a multiple of this long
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
            source = pointer_to(context, builder, rows, tiles, args[3], builder.mul(tile, WORD(16)))
            pair.append(builder.load(source, align=1))
        for top in (0, 2):
            joined = builder.shuffle_vector(*pair, rows([top, top + 4, top + 1, top + 5]))
            joined = builder.bitcast(joined, ir.VectorType(ir.DoubleType(), 2))  # moved, never computed on
            for half in range(2):
                offset = builder.add(args[1], builder.mul(args[2], WORD(top + half)))
                row = builder.extract_element(joined, WORD(half))
                builder.store(row, pointer_to(context, builder, row.type, out, args[0], offset), align=1)

    return types.void(out, types.int64, types.int64, tiles, types.int64, types.int64), emit


@inline
def _draw(out: np.ndarray, at: int, width: int, tiles: np.ndarray, ids: tuple[int, int, int, int]) -> None:
    _draw_pair(out, at, width, tiles, ids[0], ids[1])
    _draw_pair(out, at + 4 * width, width, tiles, ids[2], ids[3])


@intrinsic
def _move_line(typing: Any, out: Any, at: Any, canvas: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE // 8)
        value = builder.load(pointer_to(context, builder, line, canvas, args[2], args[3]), align=1)
        builder.store(value, pointer_to(context, builder, line, out, args[0], args[1]), align=1)

    return types.void(out, types.int64, canvas, types.int64), emit


@inline
def _put(out: np.ndarray, targets: tuple[int, ...], canvas: np.ndarray, size: int) -> None:
    """Copy the canvas to one place or two, in whole cache lines. For a few KB this beats memcpy."""
    address: Any = np.int64(out.ctypes.data)
    for at in targets:
        _move_line(out, at, canvas, 0)
    for line in range(0, size - 2 * _LINE + 1, _LINE):
        for at in targets:
            offset = line + -(address + at) % _LINE
            prefetch(address + at + offset + _LEAD)
            _move_line(out, at + offset, canvas, offset)
    for at in targets:
        for offset in (max(size - 2 * _LINE, 0), size - _LINE):
            _move_line(out, at + offset, canvas, offset)


@intrinsic
def differences(typing: Any, left: Any, right: Any, first: Any) -> Any:
    """One bit for each of GRID_STEP places, set where two grids differ."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ids, at, sides = ir.VectorType(ir.IntType(32), GRID_STEP), builder.mul(args[2], WORD(4)), []
        for kind, grid in zip((left, right), args, strict=False):
            sides.append(builder.load(pointer_to(context, builder, ids, kind, grid, at), align=1))
        return builder.bitcast(builder.icmp_unsigned("!=", *sides), WORD)

    return types.int64(left, right, types.int64), emit


@inline
def _fetch_output(address: int, bounds: tuple[int, int]) -> int:
    """Fetch a line on each side, and give the next address. `bounds` is the last, and the sides' distance."""
    prefetch(address)
    prefetch(address + bounds[1])
    return min(address + _LINE, bounds[0])


@inline
def _fetch_tiles(tiles: int, ids: tuple[int, int, int, int]) -> None:
    for tile in ids:
        prefetch(tiles + 16 * tile)


@inline
def _fetch_ahead(table: np.ndarray, codec: int, run: np.ndarray, stage: int) -> None:
    """One link in a run's chain of cache misses: its index entries, its key frame's entry, its changes."""
    if run[0] < 0 or run[2] == 0 or table[run[0], CODEC] != codec:
        return
    about, lane, end = table[run[0]], run[1], run[2]
    entries = about[INDEX] + 4 * lane * about[INDEX_WIDTH]
    first = max(end - _USUAL_DEPTH, 0)
    if stage == 0:
        prefetch(entries + 4 * first)
        prefetch(entries + 4 * end + 4)
        prefetch(about[STARTS] + 8 * lane)
        return
    index = array_at(entries, about[INDEX_WIDTH], np.uint32)
    key = first - ((index[first + 1] >> BACK_SHIFT) & MAX_BACK)
    if stage == 1:
        prefetch(entries + 4 * key)
        for offset in range(0, 4 * about[ORIGINS + 1], _LINE):
            prefetch(about[BASE] + offset)
        return
    start = about[DATA] + lane_start(about, lane)
    begin, stop = start + (index[key] & OFFSET_MASK), start + (index[end] & OFFSET_MASK)
    for address in range(begin, stop + _LINE, _LINE):
        prefetch(address)


@inline
def _show(
    about: np.ndarray,
    lane: int,
    frame: int,
    end: int,
    holds: int,
    grids: np.ndarray,
    canvas: np.ndarray,
    ahead: int,
    bounds: tuple[int, int],
    step: int,
    bits: int,
) -> int:
    """Bring the canvas to `frame`, which is not blank, of a run that goes on until `end`.

    `step` is the size of a change, and `bits` that of a tile id. Meanwhile it fetches the output from the
    address `ahead` on, and gives how far it came.
    """
    width, places = about[WIDTH], about[ORIGINS + 1]
    index = lane_index(about, lane)
    start = lane_start(about, lane)
    data = array_at(about[DATA], about[DATA_SIZE], np.uint8)
    tiles = own_array(about, TILES, np.uint8)
    blocks = own_array(about, BLOCKS, np.uint8)
    origins = own_array(about, ORIGINS, np.uint32)
    shown, wanted, stale = grids[0], grids[1], grids[2]
    block_bits = own_array(about, WIDTHS, np.int64)[BLOCK_BITS] & 31
    block_mask, place_mask = (1 << block_bits) - 1, (1 << (8 * step - block_bits)) - 1
    back, stop = (index[frame + 1] >> BACK_SHIFT) & MAX_BACK, start + (index[frame + 1] & OFFSET_MASK)

    if holds == _FRAME_BEFORE and back:
        for offset in range(start + (index[frame] & OFFSET_MASK), stop, step):
            change = load32(data, offset)
            place, block = np.uint64((change >> block_bits) & place_mask), change & block_mask
            shown[place] = block
            _draw(canvas, np.int64(origins[place]), width, tiles, tile_ids(blocks, bits, block))
            ahead = _fetch_output(ahead, bounds)
        return ahead

    copy(wanted, 0, own_array(about, BASE, np.uint32), 0, 4 * places)
    for offset in range(start + (index[frame - back] & OFFSET_MASK), stop, step):
        change = load32(data, offset)
        wanted[np.uint64((change >> block_bits) & place_mask)] = change & block_mask
    count = np.uint64(0)
    for first in range(0, places, GRID_STEP):
        differing = -1 if holds == _NOTHING else differences(wanted, shown, first)
        if places - first < GRID_STEP:
            differing &= (1 << (places - first)) - 1
        while differing:
            stale[count] = first + lowest_bit(differing)
            count += np.uint64(1)
            differing &= differing - 1
    copy(shown, 0, wanted, 0, 4 * places)
    if holds != _FRAME_BEFORE:  # once for the run: tight loops keep more misses in flight than drawing would
        later = range(stop, start + (index[end] & OFFSET_MASK), step)
        for offset in later:
            prefetch(about[BLOCKS] + (bits >> 1) * (load32(data, offset) & block_mask))
        for place in stale[:count]:
            _fetch_tiles(about[TILES], tile_ids(blocks, bits, np.int64(wanted[place])))
            ahead = _fetch_output(ahead, bounds)
        for offset in later:
            _fetch_tiles(about[TILES], tile_ids(blocks, bits, load32(data, offset) & block_mask))
            ahead = _fetch_output(ahead, bounds)
    for place in stale[:count]:
        _draw(canvas, np.int64(origins[place]), width, tiles, tile_ids(blocks, bits, np.int64(wanted[place])))
        ahead = _fetch_output(ahead, bounds)
    return ahead


@kernel
def decode(
    table: np.ndarray,
    codec: int,
    runs: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    size: int,
    stride: int,
    grids: np.ndarray,
    canvas: np.ndarray,
) -> None:
    """Serve a `table.Request`. `grids` and `canvas` are scratch space."""
    items, sides, on_canvas = len(order), runs.shape[1], -1
    holds = _NOTHING
    last_log = last_lane = last_end = last_at = -1  # the run before
    done = -1  # the last turn that was served along with the one before it
    for turn in range(-3, items):
        for stage in range(3):
            if 0 <= turn + 3 - stage < items:
                _fetch_ahead(table, codec, runs[order[turn + 3 - stage], 0], stage)
        if turn <= done:
            continue
        item, side = order[turn], 0
        while side < sides:
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            at, side = side * stride + item * size, side + 1
            if number < 0 or table[number, CODEC] != codec:
                continue
            about = table[number]
            index = lane_index(about, lane)
            frame_size, widths = about[HEIGHT] * about[WIDTH], own_array(about, WIDTHS, np.int64)
            step, bits = widths[CHANGE_SIZE], widths[TILE_BITS] & 31
            depth, lag, apart, known = size // frame_size, 0, 0, 0
            goes_on = number == last_log and lane == last_lane and 0 <= end - last_end <= depth
            # Two runs that overlap are made in one pass: an item's sides, or the first two of a window.
            if side < sides:
                partner, distance = runs[item, side], stride
            else:
                later = order[min(turn + 1, items - 1)] if sides == 1 and not goes_on else item
                partner, distance = runs[later, 0], (later - item) * size
            if distance and partner[0] == number and partner[1] == lane and 0 <= partner[2] - end <= depth:
                lag, apart, side, done = partner[2] - end, distance, side + 1, turn + (sides == 1)
            paired = apart != 0
            if goes_on and not paired:
                known = depth - (end - last_end)  # a sequence goes on from the frame on the canvas
                copy(out, at, out, last_at + size - known * frame_size, known * frame_size)
            else:
                holds = _SOME_FRAME if number == on_canvas else _NOTHING
            last_log, last_lane, last_end, last_at = number, lane, end + lag, at + apart
            ahead = address = np.int64(out.ctypes.data) + at
            bounds = address + size, apart
            for position in range(known, depth + lag):
                frame = end - depth + position
                blank = index[frame + 1] & BLANK
                if not blank:
                    ahead = max(ahead, address + position * frame_size)
                    shown = about, lane, frame, end + lag, holds, grids, canvas, ahead, bounds
                    if step == 3 and bits == NARROW_BITS:  # the usual widths, which are faster as constants
                        ahead = _show(*shown, np.int64(3), np.int64(NARROW_BITS))
                    else:
                        ahead = _show(*shown, step, bits)
                    holds, on_canvas = _FRAME_BEFORE, number
                here = at + position * frame_size
                there = here + apart - lag * frame_size
                on_first, on_second = position < depth, paired and position >= lag
                if not blank and on_first and on_second:
                    _put(out, (here, there), canvas, frame_size)
                elif not blank:
                    _put(out, (here if on_first else there,), canvas, frame_size)
                else:
                    clear(out, here if on_first else there, frame_size)
                    clear(out, there if on_second else here, frame_size)
