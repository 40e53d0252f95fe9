"""Images of floats that are bytes in disguise, such as `uint8 / 255`."""

from typing import NamedTuple

import numpy as np

from replaybank import _core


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


def values_of(scale: Scale, itemsize: int) -> np.ndarray:
    """The bits of the float that each byte stands for, as integers."""
    return _core.Scale(*scale, itemsize).widen(np.arange(256, dtype=np.uint8)).view(f"i{itemsize}")


def find_scale(observations: np.ndarray, itemsize: int) -> Scale | None:
    """The first scale that holds every one of these floats."""
    for scale in SCALES:
        try:
            _core.Scale(*scale, itemsize).narrow(observations)
        except _core.Misfit:
            continue
        return scale
    return None
