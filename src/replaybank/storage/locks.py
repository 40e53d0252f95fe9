"""Locks that survive a fork.

A child has only the thread that forked, so a lock that another thread held would stay held for ever. A fork
therefore waits for every ring's lock.
"""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import ExitStack
from functools import cache
from typing import Any

_outer: weakref.WeakSet[Any] = weakref.WeakSet()
_inner: weakref.WeakSet[Any] = weakref.WeakSet()
_registry = threading.RLock()
_held: list[ExitStack] = []


def _acquire_all() -> None:
    stack = ExitStack()
    stack.enter_context(_registry)
    _held.append(stack)
    for lock in (*_outer, *_inner):
        stack.enter_context(lock)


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
