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


def slopes(count, shape, dtype):
    """Frames like a moving camera's depth: a far background, and a slope that is never the same twice."""
    rng = np.random.default_rng(0)
    frames = np.full((count, *shape), 30_000, dtype)
    for frame in frames:
        part = frame[rng.integers(shape[0] // 2) :][:8, rng.integers(shape[1] // 2) :]
        part[:] = rng.integers(20_000) + rng.integers(-2, 6, part.shape).cumsum(1)
    return frames
