"""Decoding batches in the background."""

import hashlib
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from replaybank._arguments import whole_number
from replaybank.bank.reading import selection
from replaybank.bank.reading.ahead import Ahead, Queue, Waiting, unpacked
from replaybank.bank.reading.sequences import sample_sequences
from replaybank.bank.reading.whole_episodes import MAX_LENGTH, sample_episodes
from replaybank.bank.reading.windows import sample_windows
from replaybank.schema.tree import mapped
from replaybank.storage.outlet import Outlet

T = TypeVar("T")
_MAX_PREFETCH = 1024
_MOST_ENTRIES = 1 << 13  # more than any option may have


class BatchSource(NamedTuple):
    """What batches are drawn from."""

    draw: Callable[..., Callable[[], Any]]  # takes a sampling function of `reading`, and its arguments
    ahead: Ahead
    outlet: Outlet
    name: bytes = b""  # tells a bank's views apart


class Prefetcher(Iterator[T]):
    """An endless iterator. `draw` takes a size, chooses a batch, and gives the function that decodes it.

    Nothing is drawn before the first `next`. The thread ends when the iterator is closed or dropped.
    Batches of whole episodes differ in length, by up to `most_steps`.
    """

    def __init__(
        self,
        draw: Callable[[int], Callable[[], T]],
        size: int,
        prefetch: int,
        queue: Queue,
        outlet: Outlet,
        most_steps: int = 0,
    ) -> None:
        self._draw = draw
        self._size = size
        self._prefetch = prefetch
        self._queue: Queue | None = queue  # None once it is closed
        self._outlet = outlet
        self._most_steps = most_steps
        self._pool: ThreadPoolExecutor | None = None

    def __next__(self) -> T:
        if (queue := self._queue) is None:
            raise StopIteration
        if not self._prefetch:
            return self._draw(self._size)()
        if queue.process != os.getpid():  # The batches are the parent's, and so is the thread.
            queue.loaded = []
            queue.waiting.clear()
            queue.process = os.getpid()
            self._pool = None
        if queue.loaded:
            self._resume(queue)
        if self._pool is None and self._outlet.may_prefetch:
            self._pool = ThreadPoolExecutor(1, "replaybank-batches")
        waiting = queue.waiting  # Another thread may replace it.
        while len(waiting) <= self._prefetch:
            waiting.append(Waiting(self._draw(self._size), self._pool))
        return waiting.popleft().batch()

    def _resume(self, queue: Queue) -> None:
        empty = self._draw(0)()
        queue.waiting.extend(Waiting(partial(self._rebuilt, empty, each), None) for each in queue.loaded)
        queue.loaded = []

    def _rebuilt(self, empty: Any, packed: Any) -> Any:
        arrays = iter(unpacked(packed, empty, self._size, self._most_steps))
        on_host = mapped(lambda _: next(arrays), empty)
        sent = mapped(lambda array: self._outlet.finish([], None, [array], 1)[1][0], on_host._replace(id=()))
        return sent._replace(id=on_host.id)

    def close(self) -> None:
        """Drop the prefetched batches, and end the iterator."""
        if self._queue is not None and self._pool is not None and self._queue.process == os.getpid():
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._queue = None

    def __reduce__(self) -> Any:
        raise TypeError(
            "An iterator of batches cannot be pickled. Pickle the bank, and call batches() again."
        )


def _text(option: Any) -> str:
    """The same in every process, and for every way to write an option's value."""
    if isinstance(option, Mapping):
        return str(sorted((str(key), _text(each)) for key, each in option.items()))
    if isinstance(option, str) or not isinstance(option, Collection) or getattr(option, "ndim", 1) == 0:
        return str(option)
    entries = [str(entry) for entry in islice(option, _MOST_ENTRIES)]
    return str(sorted(entries) if isinstance(option, Set) else entries)


def batches(
    source: BatchSource,
    batch_size: int,
    length: int | None,
    windows: Mapping[str, Any] | None,
    episodes: bool,
    prefetch: int,
    options: Mapping[str, Any],
) -> Prefetcher[Any]:
    size = whole_number("batch_size", batch_size, 0)
    prefetch = whole_number("prefetch", prefetch, 0, _MAX_PREFETCH)
    lengths = []
    function: Any
    if episodes:
        if windows is not None:
            raise TypeError("episodes=True gives the windows of whole episodes. Leave windows out.")
        function = sample_episodes
        kind = "of episodes"
        options = {**options, "length": length}
    elif windows is not None:
        if length is not None or not isinstance(windows, Mapping):
            raise TypeError(
                'windows must be a dict, such as {"action": range(16)}, and comes without a length.'
            )
        function = sample_windows
        kind = "with windows"
        options = {**options, **windows}
    elif length is not None:
        function = sample_sequences
        kind = "with a length"
        lengths.append(whole_number("length", length))
    else:
        function = selection.sample
        kind = "without a length"
    known = [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"batches() {kind} takes the options {known}, not {unknown[0]!r}.")

    given = [(name, _text(options[name])) for name in sorted(options)]
    call = repr((function.__name__, size, lengths, prefetch, given, source.outlet.device is None))
    queue = source.ahead.queue_for(hashlib.sha256(call.encode() + source.name).hexdigest())
    return Prefetcher(
        lambda rows: source.draw(function, rows, *lengths, **options),
        size,
        prefetch,
        queue,
        source.outlet,
        MAX_LENGTH if episodes and length is None else 0,
    )
