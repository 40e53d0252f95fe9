"""Kernels that code a frame on its own, as a *key*, or against the earlier key that looks most like it.

A key is a byte for its colours, then a code whose guide is the row above. A frame's record is a 16-bit key
number, then a code whose guide is that key, or nothing if it equals the key. A frame of zeros has no record.
So no frame takes more than two codes to read, and a view that comes back is cheap however long it was away.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from replaybank.codec import colours, records
from replaybank.codec.colours import PIXELS, SAMPLES
from replaybank.codec.machine import (
    BYTE,
    WORD,
    array_at,
    byte_sum,
    clear,
    copy,
    equal,
    inline,
    intrinsic,
    kernel,
    pointer_to,
)
from replaybank.codec.rice import groups as rice_groups
from replaybank.codec.rice.groups import GROUP
from replaybank.codec.table import CODEC, HEIGHT, WIDTH, own_array, own_columns

KEYS, KEY_ENDS = own_columns(2)
NEW_KEY = -1
_KEY, _FRAME, _SPARE = range(3)  # rows of the workspace; a picture begins halfway along its row, after zeros
_FAR = 4  # bytes that differ by this much or more are just different
_WORTH_A_GUIDE = 0.85  # a frame that its guide shrinks less than this becomes a key, and may guide others


def workspace(frame_size: int) -> np.ndarray:
    return np.empty((3, 2 * (frame_size // GROUP + 2) * GROUP), np.uint8)


@intrinsic
def _distance(typing: Any, left: Any, right: Any) -> Any:
    """How unlike two thumbnails are."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(BYTE, SAMPLES)
        a, b = (
            builder.load(pointer_to(context, builder, kind, array_type, array, WORD(0)), align=1)
            for array_type, array in zip((left, right), args, strict=True)
        )
        greater, far = builder.icmp_unsigned(">", a, b), kind([_FAR] * SAMPLES)
        gap = builder.sub(builder.select(greater, a, b), builder.select(greater, b, a))
        return byte_sum(builder, builder.select(builder.icmp_unsigned("<", gap, far), gap, far))

    return types.int64(left, right), emit


@inline
def _above(kind: int, width: int) -> int:
    """How far back a key's guide lies: the fewest rows that clear the group itself."""
    row = width // 3 if kind == PIXELS else width
    return -(-GROUP // row) * row


@inline
def _read_key(key: np.ndarray, width: int, groups: int, work: np.ndarray) -> None:
    at, above = work.shape[1] // 2, _above(key[0], width)
    clear(work[_KEY], at - above, above)
    rice_groups.read(key[1:], groups, work[_KEY], at, work[_KEY], at - above, work[_SPARE])


@kernel
def encode(
    frame: np.ndarray,
    width: int,
    keys: np.ndarray,
    key_ends: np.ndarray,
    thumbnails: np.ndarray,
    thumbnail: np.ndarray,
    work: np.ndarray,
    modes: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Write a record or a key to `out`. Gives the number of its guide or NEW_KEY, and its size.

    Key `n` has row `n % len(thumbnails)`. `thumbnail` receives this frame's.
    """
    size, groups, count = len(frame), modes.shape[1], len(key_ends) - 1
    kind, picture, at = colours.guess(frame, width), work[_FRAME], work.shape[1] // 2
    above = _above(kind, width)
    clear(picture, at - above, above + groups * GROUP)
    colours.split(kind, frame, picture[at:])
    for number in range(SAMPLES):
        thumbnail[number] = frame[colours.sample_at(number, size)]
    guide, least = NEW_KEY, _FAR * SAMPLES + 1
    for key in range(max(count - len(thumbnails), 0), count):
        distance = _distance(thumbnail, thumbnails[key % len(thumbnails)])
        if distance <= least and keys[key_ends[key]] == kind:
            guide, least = key, distance

    alone = rice_groups.plan(picture, at, picture, at - above, modes[0], work[_SPARE])
    if guide != NEW_KEY:
        _read_key(keys[key_ends[guide] : key_ends[guide + 1]], width, groups, work)
        out[0], out[1] = guide, guide >> 8
        if equal(picture, at, work[_KEY], at, size):
            return guide, 2
        guided = rice_groups.plan(picture, at, work[_KEY], at, modes[1], work[_SPARE])
        if guided < _WORTH_A_GUIDE * alone:
            return guide, 2 + rice_groups.write(picture, at, work[_KEY], at, modes[1], work[_SPARE], out[2:])
    out[0] = kind
    return NEW_KEY, 1 + rice_groups.write(picture, at, picture, at - above, modes[0], work[_SPARE], out[1:])


@kernel
def are_sound(address: int, ends: np.ndarray, header: int, least: int, groups: int) -> bool:
    """Whether each record between `ends`, if longer than `least`, has a sound code after its header."""
    for number in range(len(ends) - 1):
        record = array_at(address + ends[number], ends[number + 1] - ends[number], np.uint8)
        if len(record) > least and not rice_groups.is_sound(record[header:], groups):
            return False
    return True


@inline
def _read_frame(about: np.ndarray, record: np.ndarray, held: int, work: np.ndarray, frame: np.ndarray) -> int:
    """`held` is the address of the key that the workspace holds, and so is the result."""
    ends = own_array(about, KEY_ENDS, np.uint32)
    number, groups, at = record[0] + 256 * np.int64(record[1]), -(-len(frame) // GROUP), work.shape[1] // 2
    key = own_array(about, KEYS, np.uint8)[ends[number] : ends[number + 1]]
    if held != about[KEYS] + ends[number]:
        _read_key(key, about[WIDTH], groups, work)
    if len(record) > 2:
        work[_FRAME, at - 1] = 0
        rice_groups.read(record[2:], groups, work[_FRAME], at, work[_KEY], at, work[_SPARE])
    colours.join(key[0], work[_FRAME if len(record) > 2 else _KEY][at:], frame)
    return about[KEYS] + ends[number]


@kernel
def decode(
    table: np.ndarray,
    codec: int,
    runs: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    size: int,
    stride: int,
    work: np.ndarray,
) -> None:
    """Serve a `table.Request`."""
    held, before = 0, -1
    for item in order:
        for side in range(runs.shape[1]):
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            if number < 0 or table[number, CODEC] != codec:
                continue
            about = table[number]
            frame_size = about[HEIGHT] * about[WIDTH]
            for frame in range(end - size // frame_size, end):
                at, shared = records.targets(runs, item, side, before, frame, frame_size, size, stride)
                record = records.record_of(about, lane, frame)
                if shared != records.UNSHARED:
                    copy(out, at, out, shared, frame_size)
                elif len(record):
                    held = _read_frame(about, record, held, work, out[at : at + frame_size])
                else:
                    clear(out, at, frame_size)
        before = item
