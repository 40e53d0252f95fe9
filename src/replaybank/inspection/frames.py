"""From observations of any layout to pictures."""

import numpy as np

from replaybank.inspection.timeline import Timeline

_SHORTEST_SIDE = 5
_CHUNK = 256


def newest_frames(observations: np.ndarray) -> np.ndarray | None:
    """The newest frame of each observation, height by width, with 3 colours last if it has any.

    None if these are not images. Channels are on the shorter end, as SB3 takes them to be. A multiple of
    three is read as colour, and any other number as a stack of grey frames.
    """
    frames = observations[:, -1] if observations.ndim == 5 else observations
    if frames.ndim == 4:
        if frames.shape[1] <= frames.shape[3]:
            frames = np.moveaxis(frames, 1, 3)
        frames = frames[..., -1] if frames.shape[3] % 3 else frames[..., -3:]
    elif frames.ndim != 3:
        return None
    return frames if min(frames.shape[1:3]) >= _SHORTEST_SIDE else None


def image_keys(timeline: Timeline) -> list[str | None]:
    """The keys that hold images, the likeliest to show the game first."""
    shapes = timeline.observation_shapes()
    keys = [key for key, shape in shapes.items() if newest_frames(np.empty((0, *shape))) is not None]
    return sorted(keys, key=lambda key: (str(key).endswith("_goal"), -np.prod(shapes[key])))


def read_frames(
    timeline: Timeline, key: str | None, times: np.ndarray, envs: np.ndarray | int, following: bool = False
) -> np.ndarray:
    """A few at a time, so that the whole stacks are never all in memory."""
    envs = np.broadcast_to(envs, times.shape)
    chunks = (slice(first, first + _CHUNK) for first in range(0, len(times), _CHUNK))
    return np.concatenate(
        [np.array(newest_frames(timeline.observations(key, times[c], envs[c], following))) for c in chunks]
    )


def as_bytes(frames: np.ndarray) -> np.ndarray:
    """Bytes stay as they are. Other values, and masks of 0 and 1, are stretched from black to white."""
    if frames.dtype == np.uint8 and frames.max() > 1:
        return frames
    values = frames.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    shades = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
    return (255 * shades).round().astype(np.uint8)
