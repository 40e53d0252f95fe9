"""Rearranging the three channels of a colour frame.

`split` makes planes with little in common: red minus green, green, and blue minus green.
"""

import numpy as np

from replaybank.codec.machine import copy, inline

GREY, PLANES, PIXELS = range(3)  # a frame is left as it is, is three planes, or has three bytes a pixel
SAMPLES = 256
_BITS = np.array([min(error, 256 - error).bit_length() for error in range(256)], np.uint8)


@inline
def sample_at(number: int, size: int) -> int:
    """Places spread by the golden ratio, which falls in step with no width."""
    return (((number * 0x9E3779B9) & 0xFFFFFFFF) * size) >> 32


@inline
def fits(colours: int, height: int, width: int) -> bool:
    return (
        colours == GREY or (colours == PLANES and height % 3 == 0) or (colours == PIXELS and width % 3 == 0)
    )


@inline
def _bits(frame: np.ndarray, at: int, apart: int, back: int, share: int) -> int:
    """Roughly what a pixel costs, given the one `back` before it. `share` takes green off the others."""
    red = np.int64(frame[at]) - frame[at - back]
    green = np.int64(frame[at + apart]) - frame[at + apart - back]
    blue = np.int64(frame[at + 2 * apart]) - frame[at + 2 * apart - back]
    return _BITS[(red - share * green) & 255] + _BITS[green & 255] + _BITS[(blue - share * green) & 255]


@inline
def guess(frame: np.ndarray, width: int) -> int:
    third, height, grey, planes, pixels = len(frame) // 3, len(frame) // width, 0, 0, 0
    for number in range(SAMPLES):
        at = 1 + sample_at(number, third - 1)
        grey += _bits(frame, at, third, 1, 0)
        planes += _bits(frame, at, third, 1, 1)
        pixels += _bits(frame, 3 * at, 1, 3, 1)
    best, least = GREY, 0.9 * grey
    for colours, bits in ((PLANES, planes), (PIXELS, pixels)):
        if bits < least and fits(colours, height, width):
            best, least = colours, bits
    return best


@inline
def split(colours: int, frame: np.ndarray, picture: np.ndarray) -> None:
    third, one = np.uint64(len(frame) // 3), np.uint64(1)  # unsigned, so that the loops vectorise
    if colours == GREY:
        copy(picture, 0, frame, 0, len(frame))
    elif colours == PLANES:
        for i in range(third):
            green = frame[third + i]
            picture[i], picture[third + i] = frame[i] - green, green
            picture[third + third + i] = frame[third + third + i] - green
    else:
        for i in range(third):
            green = frame[i + i + i + one]
            picture[i], picture[third + i] = frame[i + i + i] - green, green
            picture[third + third + i] = frame[i + i + i + one + one] - green


@inline
def join(colours: int, picture: np.ndarray, frame: np.ndarray) -> None:
    third, one = np.uint64(len(frame) // 3), np.uint64(1)
    if colours == GREY:
        copy(frame, 0, picture, 0, len(frame))
    elif colours == PLANES:
        for i in range(third):
            green = picture[third + i]
            frame[i], frame[third + i] = picture[i] + green, green
            frame[third + third + i] = picture[third + third + i] + green
    else:
        for i in range(third):
            green = picture[third + i]
            frame[i + i + i], frame[i + i + i + one] = picture[i] + green, green
            frame[i + i + i + one + one] = picture[third + third + i] + green


@inline
def to_pixels(planes: np.ndarray, pixels: np.ndarray) -> None:
    third, one = np.uint64(len(planes) // 3), np.uint64(1)
    for i in range(third):
        red, green, blue = planes[i], planes[third + i], planes[third + third + i]
        pixels[i + i + i], pixels[i + i + i + one], pixels[i + i + i + one + one] = red, green, blue


@inline
def to_planes(pixels: np.ndarray, planes: np.ndarray) -> None:
    third, one = np.uint64(len(planes) // 3), np.uint64(1)
    for i in range(third):
        red, green, blue = pixels[i + i + i], pixels[i + i + i + one], pixels[i + i + i + one + one]
        planes[i], planes[third + i], planes[third + third + i] = red, green, blue
