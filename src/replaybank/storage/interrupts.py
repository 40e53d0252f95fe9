"""Finishing a change that must not stop halfway."""

from collections.abc import Callable
from typing import Any


def run_to_completion(change: Callable[..., None], *args: Any) -> None:
    """If an exception such as KeyboardInterrupt stops `change`, run it again before the exception goes on.

    `change` must be short and safe to repeat, and whatever could refuse it must have been checked before.
    """
    try:
        change(*args)
    except BaseException:
        change(*args)
        raise
