"""Kernels that draw pictures from their records, and check records that come from a file.

Decoded pictures stay on a few canvases, of which the least recently used is drawn over. So the frames of a
stack or a sequence, whose chains overlap, decode each picture once.
"""

import numpy as np

from replaybank.codec import colours, records
from replaybank.codec.machine import array_at, clear, copy, inline, kernel, load16, prefetch
from replaybank.codec.matches.format import (
    ABOVE,
    ADDRESSES,
    END,
    FIXED,
    FORM,
    KEY,
    KEY_OF,
    LINK,
    LINKS,
    MAX_CHAIN,
    PARENT,
    PARENT_OF,
    PIXEL,
    PLANAR,
    ROW,
    WIDE,
    base,
    length_of,
    operand_size,
)
from replaybank.codec.table import CODEC, DATA, HEIGHT, WIDTH, lane_index, own_array
from replaybank.codec.vectors import move_half, move_wide

CANVAS_BYTES = 256 << 10  # for all canvases together, so that they stay in the second-level cache
_MIN_CANVASES, _MAX_CANVASES = 4, 16
_FETCHED = 2048  # bytes of a record to prefetch; the processor follows a longer one by itself
_LINE = 64
# The parts of `notes`: for each kind, how far its source lies from its target, then a place for writes that
# do not count; each kind's base in bytes; what each canvas holds, and when it was used; the time; a chain.
_GAPS, _UNUSED, _BASES, _HELD, _USED, _CLOCK, _CHAIN = 0, 16, 20, 36, 52, 68, 69


def scratch(frame_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Canvases, and notes on them. What they hold is valid only while the logs read stay alive."""
    count = min(max(CANVAS_BYTES // frame_size, _MIN_CANVASES), _MAX_CANVASES)
    return np.empty((count, frame_size + 2 * WIDE), np.uint8), np.zeros(_CHAIN + MAX_CHAIN, np.int64)


@inline
def _repeat(target: int, gap: int, size: int) -> None:
    """Copy `size` bytes from `gap` bytes away, where one wide copy is too short or would overlap."""
    end = target + size
    while -WIDE < gap < 0 and target < end:  # each copy doubles the pattern
        move_wide(target, target + gap)
        target, gap = target - gap, 2 * gap
    if target < end:  # the later stores are aligned, which is quicker
        move_wide(target, target + gap)
        target = (target + WIDE) & -(WIDE // 2)
    while target < end:
        move_wide(target, target + gap)
        target += WIDE


@inline
def _draw(
    record: np.ndarray, target: int, size: int, pixel: int, parent: int, key: int, notes: np.ndarray
) -> None:
    """Decode a record at the address `target`, given the addresses of its parent's and its key's pixels."""
    for kind in range(16):
        source = ABOVE if kind < FIXED else kind & 3
        notes[_GAPS + kind] = notes[_BASES + kind] + (
            parent - target if source == PARENT else key - target if source == KEY else 0
        )
    start: int = np.int64(record.ctypes.data)  # type: ignore[assignment]
    operands, tokens, end, slot = 0, len(record), target + size, 0
    while target < end:
        tokens -= 2
        token = load16(record, tokens)
        kind, literals = (token >> 4) & 15, (token & 15) * pixel
        move_half(target, start + operands)
        if literals > WIDE // 2:
            move_wide(target, start + operands)
        target, operands, extra = target + literals, operands + literals, operand_size(kind)
        gap = notes[_GAPS + kind] + (load16(record, operands) & ((1 << 8 * extra) - 1)) * pixel
        notes[slot + _UNUSED * (extra == 0)] = gap
        operands, slot, length = operands + extra, (slot + (extra > 0)) & 3, (token >> 8) * pixel
        if np.uint64(length) <= min(np.uint64(-gap), np.uint64(WIDE)):
            move_wide(target, target + gap)
        else:
            length = length_of(token >> 8) * pixel
            _repeat(target, gap, length)
        target += length


@inline
def _span(about: np.ndarray, number: int) -> tuple[int, int]:
    """The address and size of a picture's record."""
    links = own_array(about, LINKS, np.uint32)
    begin = np.int64(links[LINK * (number - 1) + END])
    address = own_array(about, ADDRESSES, np.int64)[number] if about[ADDRESSES + 1] else about[DATA] + begin
    return address, links[LINK * number + END] - begin


@kernel
def picture(about: np.ndarray, number: int, canvases: np.ndarray, notes: np.ndarray) -> int:
    """The address of a picture's pixels, which stay there until a few more have been drawn."""
    links, form = own_array(about, LINKS, np.uint32), own_array(about, FORM, np.int64)
    size, depth, pixels = about[HEIGHT] * about[WIDTH], 0, 0
    first: int = np.int64(canvases.ctypes.data) + WIDE  # type: ignore[assignment]
    while number and not pixels:
        address, length = _span(about, number)
        pixels = address if length == size else 0
        for canvas in range(len(canvases)):
            if notes[_HELD + canvas] == address:
                notes[_CLOCK] += 1
                notes[_USED + canvas], pixels = notes[_CLOCK], first + canvas * canvases.shape[1]
        if not pixels:
            notes[_CHAIN + depth], depth = number, depth + 1
            number = np.int64(links[LINK * number + PARENT_OF])  # type: ignore[assignment]
    for kind in range(16 if depth else 0):
        notes[_BASES + kind] = base(kind, form[ROW]) * form[PIXEL]
    for step in range(depth - 1, -1, -1):
        number, oldest = notes[_CHAIN + step], 0
        for canvas in range(len(canvases)):
            oldest = canvas if notes[_USED + canvas] < notes[_USED + oldest] else oldest
        (address, length), key = _span(about, number), np.int64(links[LINK * number + KEY_OF])
        target, key_pixels = first + oldest * canvases.shape[1], _span(about, key)[0] if key else 0
        _draw(array_at(address, length, np.uint8), target, size, form[PIXEL], pixels, key_pixels, notes)
        notes[_CLOCK] += 1
        notes[_HELD + oldest], notes[_USED + oldest], pixels = address, notes[_CLOCK], target
    return pixels


@inline
def _fetch_ahead(about: np.ndarray, lane: int, end: int, stage: int) -> None:
    """One link in a run's chain of cache misses: its index entry, its links, the records of its chain."""
    index, links = lane_index(about, lane), own_array(about, LINKS, np.uint32)
    if stage == 0:
        prefetch(np.int64(index.ctypes.data) + 4 * end)
        return
    number = np.int64(index[end])
    if stage == 1:
        for back in range(0, 4 * _LINE, _LINE):
            prefetch(about[LINKS] + 4 * LINK * number - back)
        return
    for _ in range(4):
        if number:
            address, length = _span(about, number)
            for offset in range(0, min(length, _FETCHED), _LINE):
                prefetch(address + offset)
            number = np.int64(links[LINK * number + PARENT_OF])


@kernel
def decode(
    table: np.ndarray,
    codec: int,
    runs: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    size: int,
    stride: int,
    canvases: np.ndarray,
    notes: np.ndarray,
) -> None:
    """Serve a `table.Request`."""
    before = -1
    for turn in range(len(order)):
        for stage in range(max(turn + 4 - len(order), 0), 3):
            coming = runs[order[turn + 3 - stage], runs.shape[1] - 1]
            if coming[0] >= 0 and table[coming[0], CODEC] == codec:
                _fetch_ahead(table[coming[0]], coming[1], coming[2], stage)
        item = order[turn]
        for side in range(runs.shape[1]):
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            if number < 0 or table[number, CODEC] != codec:
                continue
            about = table[number]
            frame_size, index = about[HEIGHT] * about[WIDTH], lane_index(about, lane)
            for frame in range(end - size // frame_size, end):
                at, shared = records.targets(runs, item, side, before, frame, frame_size, size, stride)
                if shared != records.UNSHARED:
                    copy(out, at, out, shared, frame_size)
                elif index[frame + 1] == 0:
                    clear(out, at, frame_size)
                else:
                    pixels = array_at(
                        picture(about, np.int64(index[frame + 1]), canvases, notes), frame_size, np.uint8
                    )
                    if own_array(about, FORM, np.int64)[PLANAR]:
                        colours.to_planes(pixels, out[at : at + frame_size])
                    else:
                        copy(out, at, pixels, 0, frame_size)
        before = item


@inline
def _is_sound(
    record: np.ndarray, pixels: int, pixel: int, row: int, parent: int, key: int, recent: np.ndarray
) -> bool:
    """Whether every copy stays within its picture. `recent` is scratch space for four sources and shifts."""
    for slot in range(4):
        recent[slot], recent[4 + slot] = ABOVE, -row
    operands, tokens, at, slot = 0, len(record), 0, 0
    while at < pixels:
        tokens -= 2
        if tokens < operands:
            return False
        token = load16(record, tokens)
        kind, length = (token >> 4) & 15, length_of(token >> 8)
        at, operands, extra = at + (token & 15), operands + (token & 15) * pixel, operand_size(kind)
        if operands + extra > tokens or at + length > pixels:
            return False
        source, shift = kind & 3, base(kind, row) + (load16(record, operands) & ((1 << 8 * extra) - 1))
        if kind < FIXED:
            source, shift = recent[kind], recent[4 + kind]
        elif extra:
            recent[slot], recent[4 + slot], slot = source, shift, (slot + 1) & 3
        exists = parent > 0 if source == PARENT else key > 0 if source == KEY else shift < 0
        if not (exists and 0 <= at + shift <= pixels - length):
            return False
        at, operands = at + length, operands + extra
    return operands == tokens


@kernel
def are_sound(about: np.ndarray, depths: np.ndarray, recent: np.ndarray) -> bool:
    """Whether every record decodes within bounds. The links must already be known to point backwards."""
    links, form = own_array(about, LINKS, np.uint32), own_array(about, FORM, np.int64)
    size = about[HEIGHT] * about[WIDTH]
    for number in range(1, len(depths)):
        address, length = _span(about, number)
        if length != size:
            parent, key = np.int64(links[LINK * number + PARENT_OF]), np.int64(links[LINK * number + KEY_OF])
            depths[number] = depths[parent] + 1
            record = array_at(address, length, np.uint8)
            if depths[number] > MAX_CHAIN or not _is_sound(
                record, size // form[PIXEL], form[PIXEL], form[ROW], parent, key, recent
            ):
                return False
    return True
