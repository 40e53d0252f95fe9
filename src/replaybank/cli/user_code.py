"""When the user's own modules may be imported, and from where."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from replaybank.runs.config.settings import Settings
from replaybank.runs.folder import RunFolder


@contextmanager
def importing_from_here() -> Iterator[None]:
    """Find the user's modules in the current folder, as `python -m` does. They hide no installed package."""
    here = os.getcwd()
    if added := here not in sys.path:
        sys.path.append(here)
    try:
        yield
    finally:
        if added:
            sys.path.remove(here)


@contextmanager
def of_run(
    folder: RunFolder | None,
    trusted: bool,
    typed: Settings | None = None,
    given: dict[str, Any] | None = None,
) -> Iterator[None]:
    """Refuse a run that names code which is not known to be the user's. Use the run inside this block.

    `typed` and `given` are the settings and hyperparameters of this command line, which are the user's.
    """
    from replaybank.runs.config import trust

    own = trust.named_in(typed or Settings(), given or {})
    named = [] if trusted or folder is None else trust.named_in(*folder.read_record())
    unverified = [each for each in named if each not in own and not each.is_harmless()]
    with ExitStack() as stack:
        # Only if need be: libraries try optional imports, and the current folder may be the run's.
        if trusted or not all(each.places() for each in own + unverified):
            stack.enter_context(importing_from_here())
        trust.refuse_unknown(unverified, "add --trust")
        yield
