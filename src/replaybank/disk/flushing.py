"""The flushes that nobody calls for: a few seconds after a change, and at the end of the process."""

import atexit
import logging
import math
import multiprocessing
import os
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Protocol

DELAY = 4.0  # seconds. That leaves the flush itself one of the five that are promised.
NEVER = math.inf


class Flushed(Protocol):
    """What is needed of a writer."""

    folder: Path

    def flush_if_due(self, now: float) -> None: ...

    def drop(self) -> None: ...


class Timer:
    """Has a writer flush on a thread of its own, which runs only while there are changes to flush.

    Whoever holds one of the ring's locks may call `note_change`. Whoever holds both may call `note_flush`.
    """

    def __init__(self, writer: Flushed) -> None:
        self.writer = writer
        self.due = NEVER
        self._pid = os.getpid()
        self._is_running = False
        self._busy = threading.RLock()
        # Released to end the thread. A finalizer may do that at any moment, which an Event does not allow.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        _watch_exit(self._pid)
        _timers.add(self)

    def note_change(self) -> None:
        if self.due == NEVER:
            self.due = time.monotonic() + DELAY
        if not self._is_running:
            self._start()

    def note_flush(self) -> None:
        self.due = NEVER

    def _start(self) -> None:
        if multiprocessing.parent_process() is not None:
            _watch_end_of_child(self._pid)
        with suppress(RuntimeError):  # Python is exiting, and then the writer is closed.
            threading.Thread(target=self._run, name="replaybank-flush", daemon=True).start()
            self._is_running = True

    def _run(self) -> None:
        has_failed = False
        while True:
            left = min(self.due - time.monotonic(), DELAY)
            if self._asleep.acquire(timeout=DELAY if has_failed else max(left, 0)):
                self._asleep.release()
                return
            with self._busy:
                has_failed = not self._flush(time.monotonic(), is_quiet=has_failed)
            if self.due == NEVER:
                self._is_running = False
                if self.due == NEVER or self._is_running:  # else a change came in between
                    return
                self._is_running = True

    def _flush(self, now: float, is_quiet: bool = False) -> bool:
        """After a failure the flush stays due, so the next `add`, `update` or `close` tries it and raises."""
        try:
            self.writer.flush_if_due(now)
        except Exception as error:
            if not is_quiet:
                logging.getLogger("replaybank").error(
                    "The newest changes to the bank in %s are not on disk. %s", self.writer.folder, str(error)
                )
            return False
        return True

    def stop(self) -> None:
        _timers.discard(self)
        self.due = NEVER
        with suppress(RuntimeError):  # It was stopped before.
            self._asleep.release()


# One for each open writer. This also keeps a writer and its lock whole while the collector frees a cycle that
# holds their owner, whose `__del__` then needs them.
_timers: set[Timer] = set()


def _own_timers() -> list[Timer]:
    """A forked child has its parent's too."""
    return [timer for timer in list(_timers) if timer._pid == os.getpid()]


def wait_for_flush(folder: Path) -> None:
    """A bank that is dropped during a timer's flush is closed only when that ends."""
    for timer in _own_timers():
        if timer.writer.folder == folder:
            with timer._busy:
                pass


def _close_all() -> None:
    with ExitStack() as stack:  # so that one that fails does not stop the others
        for timer in _own_timers():
            stack.callback(timer.writer.drop)


@cache
def _watch_exit(pid: int) -> None:
    atexit.register(_close_all)


def _other_threads() -> list[threading.Thread]:
    ours = threading.current_thread(), threading.main_thread()
    return [thread for thread in threading.enumerate() if not thread.daemon and thread not in ours]


def _flush_all() -> None:
    for timer in _own_timers():
        timer._flush(time.monotonic() + DELAY)


def _flush_after_other_threads() -> None:
    while threads := _other_threads():
        with suppress(RuntimeError):  # It has not quite started.
            threads[0].join()
    _flush_all()


def _end_child() -> None:
    """The process's target has returned. It still waits for its threads, which may go on adding."""
    _flush_all()
    if _other_threads():
        threading.Thread(target=_flush_after_other_threads, name="replaybank-flush").start()


@cache
def _watch_end_of_child(pid: int) -> None:
    """Under fork and forkserver, a `multiprocessing.Process` ends without running `atexit` functions."""
    Finalize(None, _end_child, exitpriority=-1000)
