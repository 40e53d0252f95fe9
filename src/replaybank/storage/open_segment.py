"""The segment that is being written. Frames come into it encoded from pixels, or grafted from other logs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from replaybank.codec.log import FrameLog, resized, roomy
from replaybank.codec.machine import copy, equal, kernel
from replaybank.codec.threads import share
from replaybank.schema.remote import Remote
from replaybank.storage.layout import Layout, as_bytes
from replaybank.storage.remote_track import RemoteTrack
from replaybank.storage.segment import MAX_TRACKS, Segment, Track

_MAX_FRAMES = 0xFFFF  # in a lane


@kernel
def _find_new_frames(
    obs: np.ndarray,
    next_obs: np.ndarray,
    sides: int,
    envs: np.ndarray,
    latest: np.ndarray,
    follows: np.ndarray,
    tops: np.ndarray,
    ends: np.ndarray,
    row: int,
    frames: np.ndarray,
    lanes: np.ndarray,
) -> int:
    """Copy out the frames that the log lacks, and give their number; -1 if the lanes are full.

    Repeats are found by comparing bytes with the environment's `latest` observation. They are never inferred
    from `done` flags, which a second `learn()` or an evaluation on the same environment would make untrue.
    """
    size, frame_size = obs.shape[1], frames.shape[1]
    depth, found = size // frame_size, 0
    for i in range(len(envs)):
        env = envs[i]
        at, end, before, before_at = i * size, tops[env], latest, env * size
        if end + 2 * depth > _MAX_FRAMES:
            return -1
        for side in range(sides):
            stack = next_obs if side else obs
            same = equal(before, before_at, stack, at, size)
            if side == 0:
                follows[i] = same
            if end == 0:
                new = depth
            elif same:
                new = 0
            else:
                new = 1 if equal(before, before_at + frame_size, stack, at, size - frame_size) else depth
            copy(frames, found * frame_size, stack, at + size - new * frame_size, new * frame_size)
            for _ in range(new):
                lanes[found] = env
                found += 1
            end += new
            ends[row + i, side] = end
            before, before_at = stack, at
        if ends.shape[1] > sides:
            ends[row + i, sides] = env
        tops[env] = end
        copy(latest, env * size, before, at, size)
    return found


@kernel
def _find_runs(lanes: np.ndarray, depth: int, current: np.ndarray, runs: np.ndarray, ends: np.ndarray) -> int:
    """List the runs of frames that some rows need, and give their number.

    `ends` is then counted from the start of the first run, as if they all lay in one lane. `lanes` is used
    up, and `current`, which is all -1, is scratch space with an entry for each lane.
    """
    count = 0
    for row, lane in enumerate(lanes):
        run, start, stop = current[lane], ends[row, 0] - depth, ends[row, -1]
        if run < 0 or not runs[run, 1] <= start <= runs[run, 2]:
            run, count = count, count + 1
            current[lane], runs[run, 0], runs[run, 1], runs[run, 2] = run, lane, start, stop
        runs[run, 2], lanes[row] = max(runs[run, 2], stop), run
    total = 0
    for run in range(count):
        runs[run, 3], total = total - runs[run, 1], total + runs[run, 2] - runs[run, 1]
    for row, run in enumerate(lanes):
        for side in range(ends.shape[1]):
            ends[row, side] += runs[run, 3]
    return count


def compile_kernel() -> None:
    lanes = np.zeros(0, np.int64)
    _find_runs(lanes, 1, lanes, np.zeros((0, 4), np.int64), np.zeros((0, 1), np.int64))


@dataclass(eq=False)
class _Group:
    """Consecutive environments with a track of their own, so that groups can be encoded side by side."""

    track: int
    log: FrameLog
    envs: range
    tops: np.ndarray  # the frames in each lane


class OpenSegment(Segment):
    """A method that gives False has found it full, and has added no row: close it.

    :param new_log: gives an empty log of so many lanes, for frames in `layout`
    :param groups: the environments, in groups
    """

    is_open = True

    def __init__(
        self,
        first: int,
        sides: int,
        layout: Layout,
        new_log: Callable[[int], FrameLog],
        groups: Sequence[range],
    ) -> None:
        super().__init__(first, (), np.zeros((0, sides), np.uint16), sides)
        self.layout, self._new_log, self._ranges = layout, new_log, groups
        self.encoded: list[int] = []  # the tracks that were not grafted
        self._groups: list[_Group] = []
        self._lone: list[_Group] = []  # for transitions of none of the environments
        self._remote: tuple[int, RemoteTrack] | None = None
        self._grafts: dict[Hashable, int] = {}

    @property
    def is_alone(self) -> bool:
        """Whether it has encoded transitions of none of the environments."""
        return bool(self._lone)

    @property
    def grafted(self) -> list[Track]:
        return [self.tracks[number] for number in self._grafts.values()]

    def _add_track(self, track: Track) -> int:
        width = self.sides + (2 if self.tracks else len(track.log.counts) > 1)
        self.ends, self.tracks = resized(self.ends, width, axis=1), (*self.tracks, track)
        return len(self.tracks) - 1

    def _new_group(self, envs: range) -> _Group:
        log = self._new_log(len(envs))
        self.encoded.append(self._add_track(Track(self.layout, log)))
        return _Group(self.encoded[-1], log, envs, np.zeros(len(envs), np.int64))

    def _encode(
        self,
        group: _Group,
        lanes: np.ndarray,
        sides: Sequence[np.ndarray],
        latest: np.ndarray,
        follows: np.ndarray,
        ends: np.ndarray,
        row: int,
    ) -> bool:
        layout, obs = self.layout, as_bytes(sides[0])
        next_obs = as_bytes(sides[1]) if len(sides) > 1 else obs
        if layout.scale or layout.last_axis:
            obs = layout.split(obs)
            next_obs = layout.split(next_obs) if len(sides) > 1 else obs
        most = len(lanes) * self.sides * layout.depth
        frames, owners = np.empty((most, layout.frame_size), np.uint8), np.empty(most, np.int64)
        found = _find_new_frames(
            obs, next_obs, self.sides, lanes, latest, follows, group.tops, ends, row, frames, owners
        )
        if group.track:
            ends[row : row + len(lanes), -1] = group.track
        return found >= 0 and group.log.append(frames, owners, found)

    def append(
        self,
        envs: np.ndarray,
        sides: Sequence[np.ndarray],
        latest: np.ndarray,
        follows: np.ndarray,
        alone: bool,
    ) -> bool:
        """Encode a transition for each of `envs`, and update `latest` and `follows`.

        Transitions that are `alone` are all of environment 0 in a vector of their own.
        """
        groups, rows = self._lone if alone else self._groups, self.rows + len(envs)
        if not groups:
            groups += map(self._new_group, [range(1)] if alone else self._ranges)
        if rows > len(self.ends):
            self.ends = resized(self.ends, roomy(rows) + 16)
        if len(groups) == 1:
            fits = self._encode(groups[0], envs, sides, latest, follows, self.ends, self.rows)
        else:
            fits = self._encode_on_threads(envs, sides, latest, follows)
        self.rows = rows if fits else self.rows
        return fits

    def _encode_on_threads(
        self, envs: np.ndarray, sides: Sequence[np.ndarray], latest: np.ndarray, follows: np.ndarray
    ) -> bool:
        fits = []

        def work(group: _Group) -> None:
            low, high = group.envs.start, group.envs.stop
            if len(items := np.flatnonzero((envs >= low) & (envs < high))):
                at = slice(items[0], items[-1] + 1) if items[-1] - items[0] == len(items) - 1 else items
                found, ends = np.empty(len(items), bool), np.zeros((len(items), self.sides + 2), np.uint16)
                part = [side[at] for side in sides]
                fits.append(self._encode(group, envs[at] - low, part, latest[low:high], found, ends, 0))
                follows[at], self.ends[self.rows + items] = found, ends

        share(work, self._groups)
        return all(fits)

    def append_remote(self, envs: np.ndarray, sides: Sequence[Remote], flags: np.ndarray) -> bool:
        """The same for observations on a device, given their encoder's comparison."""
        if self._remote is None:
            remote = RemoteTrack(self.layout, self._ranges[-1].stop)
            self.encoded.append(self._add_track(Track(self.layout, remote.log)))
            self._remote = self.encoded[-1], remote
        if (ends := self._remote[1].append(envs, sides, flags, _MAX_FRAMES)) is None:
            return False
        self._extend(np.column_stack([ends, envs, np.full(len(envs), self._remote[0])]))
        return True

    def _extend(self, ends: np.ndarray) -> None:
        if (stop := self.rows + len(ends)) > len(self.ends):
            self.ends = resized(self.ends, roomy(stop) + 16)
        self.ends[self.rows : stop] = ends[:, : self.ends.shape[1]]
        self.rows = stop

    def graft(self, source: Segment, rows: np.ndarray) -> bool:
        """Add these rows of a closed segment, without decoding them."""
        lanes, owners, sides = source.lanes(rows), source.track_numbers(rows), self.sides
        new = np.zeros((len(rows), sides + 2), np.uint16)
        for number, (layout, log) in enumerate(source.tracks):
            at: slice | np.ndarray = (
                np.flatnonzero(owners == number) if len(source.tracks) > 1 else slice(None)
            )
            if not len(ends := source.ends[rows[at], :sides].astype(np.int64)):
                continue
            if (key := (layout, log.kind)) not in self._grafts:
                if len(self.tracks) + len(self._ranges) + 1 >= MAX_TRACKS:
                    return False
                self._grafts[key] = self._add_track(Track(layout, log.empty()))
            target, runs = self.tracks[self._grafts[key]].log, np.empty((len(ends), 4), np.int64)
            count = _find_runs(lanes[at], layout.depth, np.full(len(log.counts), -1), runs, ends)
            ends += target.counts[0]
            if ends.max() > _MAX_FRAMES or not target.graft(log, runs[:count, :3]):
                return False
            new[at, :sides], new[at, -1] = ends, self._grafts[key]
        self._extend(new)
        return True
