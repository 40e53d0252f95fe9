"""Working out which environment each step of a flat batch came from.

Frames are shared between the steps of one lane, so a step should go to the lane whose last step it continues.
A wrong guess costs memory, but never changes what is read back.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from functools import cache

import numpy as np

MAX_LANES = 1024
_REMEMBERED = 2 * MAX_LANES
_ENDED = -1


@cache
def _weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64) | np.uint64(1)


def fingerprints(images: np.ndarray) -> list[int]:
    """A number for each image, which is the same for equal images."""
    rows = np.ascontiguousarray(images).reshape(len(images), -1).view(np.uint8)
    words = rows[:, : rows.shape[1] // 8 * 8].view(np.uint64)
    return (words @ _weights(words.shape[1])).tolist()


class StreamFinder:
    """Each step has a `head` and a `tail`. It continues an earlier step whose tail equals its head.

    A step that continues none takes over the lane that has waited longest. If the step that was last in that
    lane is continued after all, there are more environments than lanes, and one is added. So shuffled data
    and long runs of one environment need one lane, and N interleaved environments settle on N.
    """

    def __init__(self) -> None:
        self._time = 0
        self._last_used = OrderedDict({0: _ENDED})  # by lane, longest wait first
        self._waiting: OrderedDict[int, deque[tuple[int, int]]] = OrderedDict()  # by tail: lanes and times

    def assign(self, heads: Iterable[int], tails: Iterable[int], ends: Iterable[bool]) -> np.ndarray:
        """A lane for each step. `ends` marks the steps that end an episode."""
        lanes = []
        for head, tail, is_end in zip(heads, tails, ends, strict=True):
            lanes.append(lane := self._lane_for(head))
            self._time += 1
            self._last_used[lane] = _ENDED if is_end else self._time
            self._last_used.move_to_end(lane, last=not is_end)
            if not is_end:
                self._waiting.setdefault(tail, deque(maxlen=MAX_LANES)).append((lane, self._time))
            if len(self._waiting) > _REMEMBERED:
                self._waiting.popitem(last=False)
        return np.array(lanes, np.int64)

    def _lane_for(self, head: int) -> int:
        idlest, idle_since = next(iter(self._last_used.items()))
        if not (waiting := self._waiting.get(head)):
            return idlest
        lane, time = next((each for each in waiting if self._last_used[each[0]] == each[1]), waiting[-1])
        waiting.remove((lane, time))
        if not waiting:
            del self._waiting[head]
        if self._last_used[lane] == time:
            return lane
        # Every environment that is still running has had a turn since this one's last.
        return idlest if idle_since < time or len(self._last_used) == MAX_LANES else len(self._last_used)
