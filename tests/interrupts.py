"""Raising KeyboardInterrupt between any two lines of our own code."""

import sys
from contextlib import suppress
from pathlib import Path

import replaybank

_PACKAGE = str(Path(replaybank.__file__).parent)


def interrupted(call, line):
    """Run `call`, and interrupt it before the line with this number among those of ours that it runs.

    Gives whether it got that far.
    """
    left = line

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        left -= event == "line"
        if left < 0:
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(before)
    return left < 0
