"""A track of Rice codes whose frames were compared and encoded on a device."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from replaybank import _core
from replaybank._core import address_of
from replaybank.codec.rice import RiceLog
from replaybank.schema.remote import Remote
from replaybank.storage.layout import Layout

# "New" is not the observation before with one more frame.
OBS_DIFFERS = 1
OBS_IS_NEW = 2
NEXT_DIFFERS = 4
NEXT_IS_NEW = 8


class Codes(NamedTuple):
    """For each frame, a code in `data` with two free bytes before it. A frame of zeros has the size 0."""

    data: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    is_key: np.ndarray  # if not, it is guided by its environment's last key


class RemoteEncoder(Protocol):
    def load(self, latest: np.ndarray) -> None:
        """Take the bytes of each environment's last observation."""

    def compare(self, layout: Layout, envs: np.ndarray, sides: Sequence[Remote]) -> np.ndarray:
        """The four flags above, for each step."""

    def encode(
        self, layout: Layout, envs: np.ndarray, sides: Sequence[Remote], new: np.ndarray, has_key: np.ndarray
    ) -> Codes:
        """The last `new[step, side]` frames of each observation. The next observations become the last."""


def colours_of(layout: Layout) -> int:
    pixels = layout.pixels
    return _core.PLANES if pixels.planar else _core.PIXELS if pixels.size == 3 else _core.GREY


class RemoteTrack:
    def __init__(self, layout: Layout, n_envs: int) -> None:
        self.layout = layout
        self.log = RiceLog(n_envs, *layout.matrix, pixels=layout.pixels)
        self._keys = np.full(n_envs, -1)  # each environment's last

    def append(
        self, envs: np.ndarray, sides: Sequence[Remote], flags: np.ndarray, most: int
    ) -> np.ndarray | None:
        """Gives the `ends` of these steps, or None if a lane would pass `most` frames or the log is full."""
        log = self.log
        depth = self.layout.depth
        tops = self.log.counts[envs]
        is_new = np.stack([(flags & OBS_IS_NEW != 0) | (tops == 0), flags & NEXT_IS_NEW != 0], axis=1)
        differs = np.stack([(flags & OBS_DIFFERS != 0) | (tops == 0), flags & NEXT_DIFFERS != 0], axis=1)
        new = np.where(is_new, depth, 1) * differs
        ends = tops[:, None] + new.cumsum(axis=1)
        if ends.max() > most:
            return None
        data, starts, sizes, is_key = sides[0].encoder.encode(
            self.layout, envs, sides, new, self._keys[envs] >= 0
        )
        lanes = envs.repeat(new.sum(axis=1))
        frames = np.arange(len(sizes))

        # A frame's key is the last one of its lane, from this step or an earlier one.
        last_key = np.maximum.accumulate(np.where(is_key, frames, -1)) if len(frames) else frames
        is_fresh = (last_key >= 0) & (lanes[last_key] == lanes)
        keys = np.where(is_fresh, log.key_count - 1 + is_key.cumsum(), self._keys[lanes])
        data[starts[is_key] - 1] = colours_of(self.layout)
        if not log.add_keys(address_of(data) + starts[is_key] - 1, sizes[is_key] + 1):
            return None
        coded = sizes > 0
        data[starts[coded] - 2] = keys[coded] & 255
        data[starts[coded] - 1] = keys[coded] >> 8
        if not log.extend(lanes, address_of(data) + starts - 2, (np.where(is_key, 0, sizes) + 2) * coded):
            return None
        self._keys[lanes] = keys
        return ends
