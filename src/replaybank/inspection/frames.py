"""From observations of any layout to pictures."""

from colorsys import hsv_to_rgb

import numpy as np

from replaybank.inspection.timeline import Timeline

_SHORTEST_SIDE = 5
_CHUNK = 256
_SAMPLES = 16  # the observations that decide whether an array holds masks


def spaced(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced numbers below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _planes(observations: np.ndarray) -> np.ndarray | None:
    """Each observation as height, width and channels, or None if these are not images.

    Two equal axes at one end are the image. Otherwise the channels are on the shorter end, as in SB3.
    """
    planes = observations[:, -1] if observations.ndim == 5 else observations
    if planes.ndim == 3:
        planes = planes[..., None]
    elif planes.ndim != 4:
        return None
    else:
        first, middle, last = planes.shape[1:]
        if first != middle and (middle == last or first <= last):
            planes = np.moveaxis(planes, 1, 3)
    return planes if min(planes.shape[1:3]) >= _SHORTEST_SIDE and planes.shape[3] else None


def _painted(masks: np.ndarray) -> np.ndarray:
    """Each channel in a colour of its own, on black. A later channel covers an earlier one."""
    count = masks.shape[3]
    colours = [(0, 0, 0), *(hsv_to_rgb(n / count, 0.5 if n % 2 else 0.9, 1) for n in range(count))]
    top = np.where(masks.any(3), count - masks[..., ::-1].argmax(3), 0)
    return (255 * np.array(colours)).astype(np.uint8)[top]


def newest_frames(observations: np.ndarray, are_masks: bool = False) -> np.ndarray | None:
    """The newest frame of each observation, height by width, with 3 colours last if it has any.

    None if these are not images. A multiple of three channels is read as colour, and any other number as a
    stack of grey frames. Masks, such as MinAtar's, have a channel for each kind of object.
    """
    planes = _planes(observations)
    if planes is None:
        return None
    if are_masks and planes.shape[3] not in (1, 3):
        return _painted(planes)
    return planes[..., -1] if planes.shape[3] % 3 else planes[..., -3:]


def image_labels(timeline: Timeline) -> list[str]:
    """The arrays that hold images, the likeliest to show the scene first."""
    shapes = timeline.observation_shapes
    labels = [label for label, shape in shapes.items() if _planes(np.empty((0, *shape))) is not None]
    return sorted(labels, key=lambda label: ("_goal'" in label, -np.prod(shapes[label])))


def read_frames(timeline: Timeline, label: str, positions: np.ndarray, following: bool = False) -> np.ndarray:
    """A few at a time, so that the whole stacks are never all in memory."""
    samples = timeline.observations(label, spaced(len(timeline), _SAMPLES))
    are_masks = bool(samples.any() and ((samples == 0) | (samples == 1)).all())
    chunks = (positions[first : first + _CHUNK] for first in range(0, len(positions), _CHUNK))
    decoded = (timeline.observations(label, chunk, following) for chunk in chunks)
    return np.concatenate([np.array(newest_frames(each, are_masks)) for each in decoded])


def as_bytes(frames: np.ndarray) -> np.ndarray:
    """Bytes stay as they are. Other values, and masks of 0 and 1, are stretched from black to white."""
    if frames.dtype == np.uint8 and frames.max() > 1:
        return frames
    values = frames.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    shades = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
    return (255 * shades).round().astype(np.uint8)
