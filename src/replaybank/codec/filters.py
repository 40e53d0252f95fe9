"""Reversible rearrangements that make a shaded picture easier for zstd.

A filter's code is a direction, plus RGB or not. With a direction, each byte has its neighbour on the left
or above subtracted, modulo 256. With RGB, the frame's three thirds are then interleaved byte by byte.
"""

import numpy as np

from replaybank.codec.machine import copy, inline, kernel

NONE, LEFT, ABOVE, RGB = 0, 1, 2, 4


def choices(height: int) -> list[int]:
    directions = [NONE, LEFT, ABOVE]
    return directions + [RGB + direction for direction in directions if height % 3 == 0]


def apply(code: int, frame: np.ndarray, width: int) -> np.ndarray:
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
    if code >= RGB:
        third = len(frame) // 3
        red, green, blue = frame[:third], frame[third : 2 * third], frame[2 * third :]
        for i in range(third):
            at = np.uint64(
                3 * i
            )  # unsigned, so that no test for a negative index stops the loop's vectorising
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
