"""One pool of threads for the whole process, made on first use and again after a fork.

A batch is decoded in under a millisecond, and the futures of `ThreadPoolExecutor` would add a sixth to that.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

Part = TypeVar("Part")

BYTES_PER_THREAD = 2 << 20  # of output; for less, waking a thread costs about what it saves
_MOST_THREADS = os.cpu_count() or 1


class _Job:
    __slots__ = ("error", "lock", "work")

    def __init__(self, work: Callable[[], object]) -> None:
        self.work: Callable[[], object] | None = work
        self.error: BaseException | None = None
        self.lock = threading.Lock()

    def finish(self) -> None:
        """Do the work, or wait for the thread that has begun it."""
        with self.lock:
            work, self.work = self.work, None
            try:
                if work is not None:
                    work()
            except BaseException as error:
                self.error = error


def _serve(jobs: "SimpleQueue[_Job]") -> None:
    while True:
        if (job := jobs.get()).work is not None:
            job.finish()
        del job


@cache
def _pool(process: int) -> tuple["SimpleQueue[_Job]", list[threading.Thread]]:
    """A forked child has none of its parent's threads, so each process id gets a pool of its own."""
    return SimpleQueue(), []


def share(work: Callable[[Part], object], parts: Sequence[Part]) -> None:
    """Call `work` on every part. The caller does the first, and any that no thread has started by then."""
    (waiting, threads), jobs = _pool(os.getpid()), [_Job(partial(work, part)) for part in parts[1:]]
    try:
        while len(threads) < min(len(jobs), _MOST_THREADS):
            thread = threading.Thread(target=_serve, args=[waiting], name="replaybank", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, or the system has no more threads
                break
            threads.append(thread)
        for job in jobs if threads else ():
            waiting.put(job)
        work(parts[0])
        for job in reversed(jobs):
            job.finish()
            if job.error is not None:
                raise job.error
    except BaseException:  # the caller may then touch what the threads are working on
        for job in jobs:
            job.work = None
        for job in jobs:
            job.finish()
        raise


def in_parts(
    work: Callable[[np.ndarray], object],
    items: np.ndarray,
    item_bytes: int,
    threads: int,
    head_start: int = 0,
) -> None:
    """Call `work` on the items, which write so many bytes each: in one part, or in one for each thread.

    The caller's part is larger by up to `head_start`, the bytes that it writes while the others wake.
    """
    if threads > 1 and (count := min(threads, len(items), len(items) * item_bytes // BYTES_PER_THREAD)) > 1:
        lead = min(head_start // item_bytes, len(items) // (4 * count))
        stops = [lead + (len(items) - lead) * n // count for n in range(1, count + 1)]
        share(work, [items[start:stop] for start, stop in pairwise([0, *stops])])
    else:
        work(items)
