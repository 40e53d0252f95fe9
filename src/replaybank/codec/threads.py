"""One pool of threads for the whole process, made on first use and again after a fork."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import TypeVar

import numpy as np

Part = TypeVar("Part")

BYTES_PER_THREAD = 2 << 20  # of output; for less, waking a thread costs about what it saves


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process id gets a pool of its own."""
    return ThreadPoolExecutor(os.cpu_count(), "replaybank")


def share(work: Callable[[Part], object], parts: Sequence[Part]) -> None:
    """Call `work` on every part. The caller does the first, and any that no thread has started by then."""
    futures: list[Future[object]] = []
    with suppress(RuntimeError):  # Python is exiting, and starts no more threads
        for part in parts[1:]:
            futures.append(_pool(os.getpid()).submit(work, part))
    try:
        for part in (parts[0], *parts[1 + len(futures) :]):
            work(part)
        for future, part in reversed(list(zip(futures, parts[1:], strict=False))):
            if future.cancel():
                work(part)
            else:
                future.result()
    except BaseException:  # the caller may then touch what the threads are working on
        wait([future for future in futures if not future.cancel()])
        raise


def in_parts(work: Callable[[np.ndarray], object], items: np.ndarray, item_bytes: int, threads: int) -> None:
    """Call `work` on the items, which write so many bytes each: in one part, or in one for each thread."""
    if threads > 1 and (count := min(threads, len(items), len(items) * item_bytes // BYTES_PER_THREAD)) > 1:
        share(work, [items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count)])
    else:
        work(items)
