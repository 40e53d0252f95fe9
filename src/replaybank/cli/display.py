"""How the commands put errors, warnings and figures into words."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from replaybank.runs.memory import MemoryUse

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class CommandError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


def _one_line(message: object) -> str:
    return " ".join(_COLOUR.sub("", str(message)).split())


@contextmanager
def user_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Show these errors, and those of files, memory and missing packages, in one line."""
    kinds += (OSError, MemoryError, ModuleNotFoundError)
    try:
        yield
    except kinds as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}." if named else _one_line(error)  # type: ignore[attr-defined]
        raise CommandError(message or type(error).__name__) from error


def show_warning(message: object, *origin: Any, **more: Any) -> None:
    print(f"warning: {_one_line(message)}", file=sys.stderr)


def size(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def scores(values: list[float]) -> str:
    mean = sum(values) / len(values)
    games = counted(len(values), "whole game")
    return f"{mean:,.1f} over {games} (from {min(values):,.6g} to {max(values):,.6g})"


def memory(use: MemoryUse) -> list[tuple[str, str]]:
    """Two rows: our bytes, and SB3's for the same transitions."""
    ours = f"{size(use.nbytes_in_use)} for {counted(use.transitions, 'transition')}"
    theirs = f"{size(use.sb3_nbytes_in_use)} for the same"
    if use.transitions:
        theirs += f", {use.sb3_nbytes_in_use / use.nbytes_in_use:,.1f} times as much"
    if use.transitions < use.capacity:
        ours += f" ({size(use.nbytes)} with its {counted(use.capacity - use.transitions, 'empty slot')})"
        theirs += f" ({size(use.sb3_nbytes)} with its empty slots)"
    return [("Buffer", ours), ("SB3's buffer", theirs)]


def table(rows: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        print(f"{label:<{width}}  {text}", flush=True)
