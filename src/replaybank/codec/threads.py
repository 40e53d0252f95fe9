"""When work on frames is split over threads. The core has the pool, but zstd is called from Python."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")

BYTES_PER_THREAD = 2 << 20  # of frames; for less, waking a thread costs about what it saves


def on_threads(work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """Call `work` on each part at once. It is for work of milliseconds, since the threads are new."""
    if len(parts) < 2:
        return list(map(work, parts))
    with ThreadPoolExecutor(len(parts) - 1, "replaybank") as pool:
        try:
            others = pool.map(work, parts[1:])
        except RuntimeError:  # Python is exiting
            others = map(work, parts[1:])
        return [work(parts[0]), *others]
