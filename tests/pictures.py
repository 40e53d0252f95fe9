"""Short films that lead to every codec, made with NumPy alone."""

import numpy as np

KINDS = "sprites", "scrolling", "shaded", "levels", "noise"


def film(kind, count, shape):
    """Frames of bytes, whose last two axes are rows and columns."""
    rng = np.random.default_rng(0)
    *planes, height, width = shape
    if kind == "noise":
        return rng.integers(256, size=(count, *shape), dtype=np.uint8)
    if kind == "levels":
        return 77 * rng.integers(4, size=(count, *shape), dtype=np.uint8)
    if kind == "sprites":
        frames = np.full((count, *shape), 40, np.uint8)
        for step, frame in enumerate(frames):
            frame[..., step % height :, 3 * step % width :][..., :4, :3] = 200
        frames[count // 3] = 0
        return frames
    if kind == "scrolling":
        scene = rng.integers(256, size=(*planes, height, width + count), dtype=np.uint8).repeat(3, -1)
        return np.stack([scene[..., step : step + width] for step in range(count)])
    shades = rng.integers(-2, 3, shape).cumsum(-1)
    return (shades + rng.integers(3, size=(count, *shape))).astype(np.uint8)
