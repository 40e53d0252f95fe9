"""How the commands put errors, warnings and figures into words."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class CommandError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


def _one_line(message: object) -> str:
    return " ".join(_COLOUR.sub("", str(message)).split())


@contextmanager
def user_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Show these errors, and those of files, memory and missing packages, in one line."""
    try:
        yield
    except (OSError, MemoryError, ModuleNotFoundError, *kinds) as error:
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


def memory(nbytes: int, plain_nbytes: int, transitions: int, capacity: int) -> list[tuple[str, str]]:
    """Our bytes beside SB3's for the same transitions. SB3's empty slots are not counted against it."""
    held = f"{size(nbytes)} for {counted(transitions, 'transition')}"
    if not transitions:
        return [("Buffer", f"{held}, with room for {capacity:,}")]
    plain = plain_nbytes * transitions / capacity
    same = f"{size(plain)} for the same transitions, {plain / nbytes:,.1f} times as much"
    if transitions < capacity:
        held += f", which includes room for the actions and rewards of {capacity:,}"
        same += f"; {size(plain_nbytes)} when full"
    return [("Buffer", held), ("SB3's buffer", same)]


def table(rows: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        print(f"{label:<{width}}  {text}", flush=True)
