"""Raising KeyboardInterrupt between any two lines of our own code."""

import itertools
import sys
from contextlib import suppress
from pathlib import Path

import replaybank

_PACKAGE = str(Path(replaybank.__file__).parent)


def _counts(frame):
    """Python swallows an interrupt in a finalizer, and the collector runs those at any moment."""
    if not frame.f_code.co_filename.startswith(_PACKAGE):
        return False
    while frame is not None and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is None


def interrupted(call, line):
    """Run `call`, and interrupt it before the line with this number among those of ours that it runs.

    Gives whether it got that far.
    """
    left = line

    def trace(frame, event, _):
        nonlocal left
        if event == "call" and not _counts(frame):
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


def line_by_line():
    """Give each line's number, with a function that is `interrupted` at that line.

    Calls differ in length, so it ends only when 50 in a row have run to their end.
    """
    line = finished = 0

    def interrupt(call):
        nonlocal finished
        finished = 0 if interrupted(call, line) else finished + 1
        return not finished

    while finished < 50:
        yield line, interrupt
        line += 1


def first_runs(call, *folders):
    """Run `call`, and give the numbers for `interrupted` at which each line of ours first runs.

    With `folders`, only the lines in those folders of the package are given.
    """
    numbers, counter = {}, itertools.count()
    wanted = tuple(str(Path(_PACKAGE, folder)) for folder in folders) or _PACKAGE

    def trace(frame, event, _):
        if event == "call" and not _counts(frame):
            return None
        if event == "line":
            numbers.setdefault((frame.f_code.co_filename, frame.f_lineno), next(counter))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return [number for (name, _), number in numbers.items() if name.startswith(wanted)]


def count_lines(call):
    """Run `call`, and give the number of our lines that ran: a measure of work that needs no clock."""
    counter = itertools.count()

    def trace(frame, event, _):
        if event == "call" and not _counts(frame):
            return None
        if event == "line":
            next(counter)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return next(counter)
