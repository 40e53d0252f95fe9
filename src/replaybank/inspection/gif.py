"""One episode as an animated GIF."""

from math import isqrt
from pathlib import Path

import numpy as np

from replaybank._extras import require
from replaybank._files import replacing
from replaybank.inspection.frames import as_bytes, image_labels, read_frames
from replaybank.inspection.timeline import Timeline

_STEP_MS = 70  # the nearest that a GIF comes to Atari's 15 steps a second
_WANTED_SIDE = 256
_MOST_PIXELS = 1 << 28  # Pillow holds all the frames, so a long episode is enlarged less.


def check_playable(timeline: Timeline, episode: int) -> None:
    if not image_labels(timeline):
        raise ValueError("This buffer holds no images, so there is nothing to play. Try --plot.")
    if not 0 <= episode < len(timeline.episodes):
        held = f"holds episodes 0 to {len(timeline.episodes) - 1}" if len(timeline.episodes) else "is empty"
        raise ValueError(f"There is no episode {episode}: the buffer {held}.")


def write_gif(timeline: Timeline, episode: int, path: Path) -> None:
    """The newest frame of each observation, and then the frame that the episode ended on."""
    image = require("PIL.Image", "plot")
    check_playable(timeline, episode)
    label = image_labels(timeline)[0]
    positions = timeline.positions(episode)
    frames = read_frames(timeline, label, positions)
    if not timeline.is_record:
        frames = np.concatenate([frames, read_frames(timeline, label, positions[-1:], following=True)])
    frames = as_bytes(frames)
    count, height, width = frames.shape[:3]
    scale = max(min(_WANTED_SIDE // max(height, width), isqrt(_MOST_PIXELS // (count * height * width))), 1)
    pictures = (image.fromarray(frame.repeat(scale, 0).repeat(scale, 1)) for frame in frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        next(pictures).save(partial, "GIF", save_all=True, append_images=pictures, duration=_STEP_MS, loop=0)
