"""Reversible rearrangements that make a picture easier for zstd.

A filter's code is a direction, plus RGB or not. With a direction, each byte has its neighbour on the left
or above subtracted, modulo 256. With RGB, the frame's three thirds are then interleaved byte by byte.

Two more codes stand alone, for a frame of at most 256 colours, in three planes or at three bytes a pixel.
They give a palette of 256 three-byte colours, and then each pixel's place in it.
"""

import numpy as np

from replaybank.codec.machine import copy, inline, kernel, load32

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


@inline
def _paint(code: int, filtered: np.ndarray, frame: np.ndarray) -> None:
    (step, apart), places = _strides(code, len(frame)), filtered[3 * _COLOURS :]
    for pixel in range(np.uint64(len(places))):
        at, colour = pixel * step, load32(filtered, 3 * np.int64(places[pixel]))
        frame[at], frame[at + apart], frame[at + apart + apart] = colour, colour >> 8, colour >> 16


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
