"""Locks that survive a fork.

A child has only the thread that forked, so a lock that another thread held would stay held for ever. A fork
therefore waits for every ring's lock.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from contextlib import ExitStack
from functools import cache
from typing import Any

_outer: weakref.WeakSet[Any] = weakref.WeakSet()
_inner: weakref.WeakSet[Any] = weakref.WeakSet()
_registry = threading.RLock()
_held: list[ExitStack] = []
_PATIENCE = 1.0  # seconds that a fork waits for one lock
_PAUSE = 0.01  # in which other threads take the locks that it has let go of


def _acquire_all() -> None:
    """It lets go of all of them whenever one stays busy, and tries again.

    That lock's thread may be waiting for another of them: the garbage collector can close a dropped bank on
    any thread, at any moment.
    """
    while True:
        with ExitStack() as stack:
            stack.enter_context(_registry)
            for lock in (*_outer, *_inner):
                if not lock.acquire(timeout=_PATIENCE):
                    break
                stack.callback(lock.release)
            else:
                _held.append(stack.pop_all())
                return
        time.sleep(_PAUSE)


def _release_all() -> None:
    _held.pop().close()


@cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)


def new_lock(outer: bool = False) -> threading.RLock:
    """A re-entrant lock. While holding one, make no other; and wait for no other unless it is `outer`."""
    lock = threading.RLock()
    with _registry:
        _watch_forks()
        (_outer if outer else _inner).add(lock)
    return lock
