"""Reversible rearrangements that make a picture easier for zstd.

A filter's code is a direction, plus RGB or not. With a direction, each byte has its neighbour on the left
or above subtracted, modulo 256. With RGB, the frame's three thirds are then interleaved byte by byte.

Two more codes stand alone, for a frame of at most 256 colours, in three planes or at three bytes a pixel.
They give a palette of 256 three-byte colours, and then each pixel's place in it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from replaybank.codec.machine import BYTE, WORD, copy, inline, intrinsic, kernel, load32, pointer_to

NONE, LEFT, ABOVE, RGB = 0, 1, 2, 4
PLANE_PALETTE, PIXEL_PALETTE = 8, 16
_COLOURS, _SLOT_BITS = 256, 11


def choices(height: int, width: int) -> list[int]:
    planar = [RGB + NONE, RGB + LEFT, RGB + ABOVE, PLANE_PALETTE] if height % 3 == 0 else []
    return [NONE, LEFT, ABOVE, *planar] + ([PIXEL_PALETTE] if width % 3 == 0 else [])


def filtered_size(code: int, size: int) -> int:
    return 3 * _COLOURS + size // 3 if code >= PLANE_PALETTE else size


@inline
def _strides(code: int, size: int) -> tuple[np.uint64, np.uint64]:
    """From pixel to pixel, and from channel to channel."""
    return (np.uint64(1), np.uint64(size // 3)) if code == PLANE_PALETTE else (np.uint64(3), np.uint64(1))


@kernel
def _index_colours(code: int, frame: np.ndarray, table: np.ndarray, filtered: np.ndarray) -> bool:
    """False if there are too many. An entry of `table` is a colour and then its place, or -1."""
    (step, apart), places, used = _strides(code, len(frame)), filtered[3 * _COLOURS :], 0
    for pixel in range(np.uint64(len(places))):
        at = pixel * step
        colour = (
            np.int64(frame[at]) | np.int64(frame[at + apart]) << 8 | np.int64(frame[at + apart + apart]) << 16
        )
        slot = (colour * 0x9E3779B1 & 0xFFFFFFFF) >> (32 - _SLOT_BITS)
        while table[slot] >> 8 != colour:
            if table[slot] >= 0:
                slot = (slot + 1) % len(table)
            elif used == _COLOURS:
                return False
            else:
                for channel in range(3):
                    filtered[3 * used + channel] = colour >> (8 * channel)
                table[slot], used = colour << 8 | used, used + 1
        places[pixel] = table[slot]
    return True


@intrinsic
def _store_colours(typing: Any, frame: Any, at: Any, apart: Any, colours: Any, by_channel: Any) -> Any:
    """Write four colours as three words, so many bytes `apart`: each a channel, or else pixel after pixel."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        words = ir.VectorType(word, 4)(None)
        for lane in range(4):
            words = builder.insert_element(
                words, builder.trunc(builder.extract_value(args[3], lane), word), WORD(lane)
            )
        values, picks = builder.bitcast(words, ir.VectorType(BYTE, 16)), ir.VectorType(word, 16)
        orders = [4 * (n % 4) + n // 4 for n in range(12)], [4 * (n // 3) + n % 3 for n in range(12)]
        choices = [builder.shuffle_vector(values, values, picks(order + [0] * 4)) for order in orders]
        words = builder.bitcast(builder.select(args[4], *choices), words.type)
        for lane in map(WORD, range(3)):
            offset = builder.add(args[1], builder.mul(args[2], lane))
            target = pointer_to(context, builder, word, frame, args[0], offset)
            builder.store(builder.extract_element(words, lane), target, align=1)

    return types.void(frame, types.int64, types.int64, colours, types.boolean), emit


@inline
def _paint(code: int, filtered: np.ndarray, frame: np.ndarray) -> None:
    """Four pixels at a time, so that a store serves four bytes."""
    (step, apart), places = _strides(code, len(frame)), filtered[3 * _COLOURS :]
    whole = len(places) & ~3
    for pixel in range(0, whole, 4):
        four = load32(places, pixel)
        a, b = load32(filtered, 3 * (four & 255)), load32(filtered, 3 * ((four >> 8) & 255))
        c, d = load32(filtered, 3 * ((four >> 16) & 255)), load32(filtered, 3 * (four >> 24))
        if code == PLANE_PALETTE:
            _store_colours(frame, pixel, len(places), (a, b, c, d), True)
        else:
            _store_colours(frame, 3 * pixel, 4, (a, b, c, d), False)
    for pixel in range(whole, len(places)):
        for channel in range(3):
            at = pixel * np.int64(step) + channel * np.int64(apart)
            frame[at] = filtered[3 * np.int64(places[pixel]) + channel]


def apply(code: int, frame: np.ndarray, width: int) -> np.ndarray | None:
    """None if the frame has too many colours for a palette."""
    if code >= PLANE_PALETTE:
        filtered = np.zeros(filtered_size(code, len(frame)), np.uint8)
        return filtered if _index_colours(code, frame, np.full(1 << _SLOT_BITS, -1), filtered) else None
    if code % RGB:
        distance, original = 1 if code % RGB == LEFT else width, frame
        frame = original.copy()
        frame[distance:] -= original[:-distance]
    return np.stack(frame.reshape(3, -1), axis=1).ravel() if code >= RGB else frame  # type: ignore[call-overload]


@inline
def _add(row: np.ndarray, above: np.ndarray) -> None:
    for i in range(len(row)):
        row[i] += above[i]


@kernel
def undo(code: int, filtered: np.ndarray, width: int, frame: np.ndarray) -> None:
    if code >= PLANE_PALETTE:
        _paint(code, filtered, frame)
    elif code >= RGB:
        third = len(frame) // 3
        red, green, blue = frame[:third], frame[third : 2 * third], frame[2 * third :]
        for i in range(third):
            at = np.uint64(3 * i)  # unsigned, so that the loop vectorises
            red[i], green[i], blue[i] = filtered[at], filtered[at + np.uint64(1)], filtered[at + np.uint64(2)]
    else:
        copy(frame, 0, filtered, 0, len(frame))
    if code % RGB == LEFT:
        total = 0
        for i in range(len(frame)):
            total += frame[i]
            frame[i] = total
    elif code % RGB == ABOVE:
        for at_row in range(width, len(frame), width):
            _add(frame[at_row : at_row + width], frame[at_row - width : at_row])
