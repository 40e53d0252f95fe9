"""Decoding batches in the background."""

import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from replaybank._arguments import whole_number
from replaybank.bank import reading

T = TypeVar("T")
_MAX_PREFETCH = 1024


class Prefetcher(Iterator[T]):
    """An endless iterator. `draw` chooses a batch on the caller's thread, and gives the function that decodes
    it.

    Nothing is drawn before the first `next`. The thread ends when the iterator is closed or dropped.
    """

    def __init__(self, draw: Callable[[], Callable[[], T]], prefetch: int, in_background: bool) -> None:
        self._in_background = in_background
        self._draw, self._prefetch = draw, whole_number("prefetch", prefetch, 0, _MAX_PREFETCH)
        self._queue: deque[tuple[Callable[[], T], Future[T] | None]] = deque()
        self._pool: ThreadPoolExecutor | None = None
        self._pid = os.getpid()
        self._closed = False

    def _submit(self, decode: Callable[[], T]) -> None:
        if self._pool is None and self._in_background:
            self._pool = ThreadPoolExecutor(1, "replaybank-batches")
        self._queue.append((decode, self._pool.submit(decode) if self._pool else None))

    def __next__(self) -> T:
        if self._closed:
            raise StopIteration
        if not self._prefetch:
            return self._draw()()
        if self._pid != os.getpid():  # the thread did not survive the fork
            waiting, self._queue, self._pool, self._pid = self._queue, deque(), None, os.getpid()
            for decode, _ in waiting:
                self._submit(decode)
        while len(self._queue) <= self._prefetch:
            self._submit(self._draw())
        decode, future = self._queue.popleft()
        return decode() if future is None else future.result()

    def close(self) -> None:
        """Drop the prefetched batches, and end the iterator."""
        self._closed = True
        self._queue.clear()
        if self._pool is not None and self._pid == os.getpid():
            self._pool.shutdown(wait=False, cancel_futures=True)

    def __reduce__(self) -> Any:
        raise TypeError(
            "An iterator of batches cannot be pickled. Pickle the bank, and call batches() again."
        )


def batches(
    draw: Callable[..., Callable[[], Any]],
    batch_size: int,
    length: int | None,
    windows: Mapping[str, Any] | None,
    prefetch: int,
    options: Mapping[str, Any],
    in_background: bool,
) -> Prefetcher[Any]:
    """`draw` takes one of the sampling functions of `reading`, and the arguments to call it with."""
    sizes = [whole_number("batch_size", batch_size, 0)]
    function: Any
    if windows is not None:
        if length is not None or not isinstance(windows, Mapping):
            raise TypeError(
                'windows must be a dict, such as {"action": range(16)}, and comes without a length.'
            )
        function, kind, options = reading.sample_windows, "with windows", {**options, **windows}
    elif length is not None:
        function, kind, sizes = (
            reading.sample_sequences,
            "with a length",
            [*sizes, whole_number("length", length)],
        )
    else:
        function, kind = reading.sample, "without a length"
    known = [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"batches() {kind} takes the options {known}, not {unknown[0]!r}.")
    return Prefetcher(lambda: draw(function, *sizes, **options), prefetch, in_background)
