"""Some rows of a closed segment, with nothing of the others.

`Segment.closed` keeps whatever its rows are coded against. That is cheap, and right for trimming a ring. A
copy may be published, so it must hold only the frames that its own observations show.
"""

import numpy as np

from replaybank.codec.log import FrameLog
from replaybank.codec.reader import read_frames
from replaybank.storage.segment import Segment, Track

_DECODED_BYTES = 2 << 20  # at once, so that they are still in the cache when they are encoded again


def _shown(track: Track, lanes: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A mask, by lane and frame, of what the observations with these `ends` are made of."""
    shown = np.zeros((len(track.log.counts), track.log.counts.max()), bool)
    for back in range(1, track.layout.depth + 1):
        shown[lanes[:, None], ends - back] = True
    return shown


def _encoded_again(track: Track, shown: np.ndarray) -> FrameLog | None:
    """A closed log of the same codec and lanes, with these frames alone. None if they do not fit in one."""
    layout, old = track
    new = type(old)(len(old.counts), old.height, old.width, pixels=layout.pixels)
    frames, lanes = (np.ascontiguousarray(each) for each in np.nonzero(shown.T))  # about in order of age
    step = max(_DECODED_BYTES // old.frame_size, 1)
    for start in range(0, len(frames), step):
        part = slice(start, start + step)
        pictures = read_frames(old, lanes[part], frames[part])
        if not new.append(pictures, lanes[part]):
            return None
    return new.closed()[0]


def excerpt(source: Segment, rows: np.ndarray) -> Segment | None:
    """These rows, numbered from 0. None means that they do not fit in one segment.

    A log is shared with the source if the rows show all that it holds, and is encoded again if not.
    """
    sides = source.sides
    lanes = source.lanes(rows)
    owners = source.track_numbers(rows)
    ends = np.zeros((len(rows), sides + 2), np.uint16)
    tracks: list[Track] = []
    for number in np.unique(owners).tolist():
        track = source.tracks[number]
        at = np.flatnonzero(owners == number)
        own_ends = source.ends[rows[at], :sides].astype(np.int64)
        shown = _shown(track, lanes[at], own_ends)
        if np.count_nonzero(shown) < track.log.counts.sum() or track.log.has_hidden_frames():
            if (log := _encoded_again(track, shown)) is None:
                return None
            track = Track(track.layout, log)
            own_ends = shown.cumsum(axis=1)[lanes[at, None], own_ends - 1]
        ends[at, :sides] = own_ends
        ends[at, sides] = lanes[at]
        ends[at, sides + 1] = len(tracks)
        tracks.append(track)
    return Segment(0, tuple(tracks), ends, sides)
