"""One pool of threads for the whole process, made on first use and again after a fork."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

Part = TypeVar("Part")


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
    for part in (parts[0], *parts[1 + len(futures) :]):
        work(part)
    for future, part in reversed(list(zip(futures, parts[1:], strict=False))):
        if future.cancel():
            work(part)
        else:
            future.result()
