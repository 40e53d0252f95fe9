"""Images of floats that are bytes in disguise, such as `uint8 / 255`, and the way to the bytes and back."""

from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import inline, kernel


class Scale(NamedTuple):
    """A byte stands for `byte / divisor * factor + offset`, rounded to the float type after each step."""

    divisor: float
    factor: float = 1.0
    offset: float = 0.0


# Each is tried on the data, bit for bit. Dividing by 255 and multiplying by 1 / 255 round differently.
# Saved buffers name a scale by its place here, so add new ones at the end.
SCALES = (
    Scale(255.0),
    Scale(1.0, 1 / 255),
    Scale(1.0),
    Scale(256.0),
    Scale(255.0, 1.0, -0.5),
    Scale(127.5, 1.0, -1.0),
    Scale(128.0, 1.0, -1.0),
)
FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class Misfit(Exception):
    """A value is none of the 256 that a scale can hold."""


@inline
def _value(byte: int, terms: tuple[float, float, float], kind: type) -> float:
    return kind(byte) / terms[0] * terms[1] + terms[2]


@kernel
def _narrow(values: np.ndarray, terms: tuple[float, float, float], narrow: np.ndarray) -> bool:
    kind, wrong = values.dtype.type, 0
    offset, steps, half, top = terms[2], terms[0] / terms[1], kind(0.5), kind(255)
    for i in range(np.uint64(len(values))):
        guess = (values[i] - offset) * steps + half
        narrow[i] = byte = np.int32(guess if half - half <= guess <= top else top)
        exact = _value(byte, terms, kind)
        wrong |= (exact != values[i]) | (np.signbit(exact) != np.signbit(values[i]))
    return not wrong


@kernel
def _widen(
    narrow: np.ndarray, rows: np.ndarray, terms: tuple[float, float, float], values: np.ndarray
) -> None:
    for row in rows:
        source, target = narrow[row], values[row]
        for i in range(np.uint64(len(source))):
            target[i] = _value(source[i], terms, values.dtype.type)


def narrowed(observations: np.ndarray, itemsize: int, scale: Scale) -> np.ndarray:
    """Rows of floats, given as their bytes, at one byte each. Raises Misfit unless that loses nothing."""
    values = observations.view(f"f{itemsize}")
    narrow = np.empty(values.shape, np.uint8)
    if not _narrow(values.ravel(), tuple(map(values.dtype.type, scale)), narrow.ravel()):
        raise Misfit
    return narrow


def widen(narrow: np.ndarray, rows: np.ndarray, scale: Scale, observations: np.ndarray) -> None:
    """Undo `narrowed` in the given rows."""
    values = observations.view(f"f{observations.shape[1] // narrow.shape[1]}")
    _widen(narrow, rows, tuple(map(values.dtype.type, scale)), values)


def values_of(scale: Scale, itemsize: int) -> np.ndarray:
    """The bits of the float that each byte stands for, as integers."""
    values = np.empty((1, 256 * itemsize), np.uint8)
    widen(np.arange(256, dtype=np.uint8)[None], np.zeros(1, np.int64), scale, values)
    return values.view(f"i{itemsize}")[0]


def find_scale(observations: np.ndarray, itemsize: int) -> Scale | None:
    """The first scale that holds every one of these floats."""
    for scale in SCALES:
        try:
            narrowed(observations, itemsize, scale)
        except Misfit:
            continue
        return scale
    return None
