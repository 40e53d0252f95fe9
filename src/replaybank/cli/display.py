"""How the commands put errors, warnings and figures into words."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from math import isfinite
from typing import Any

from replaybank._scores import cut_flags
from replaybank.runs.reports.memory import MemoryUse

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class CommandError(Exception):
    """An error that the user can fix. It is shown without a traceback."""


def _one_line(message: object) -> str:
    return " ".join(_COLOUR.sub("", str(message)).split())


def _is_gymnasiums(error: Exception) -> bool:
    """Gymnasium is not imported for this, so that a mistyped flag is refused at once."""
    errors = sys.modules.get("gymnasium.error")
    return errors is not None and isinstance(error, errors.Error)


@contextmanager
def user_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Show these errors, and those of files, memory and missing packages, in one line.

    With `ValueError` come Gymnasium's errors, such as an environment that is not installed.
    """
    kinds += (OSError, MemoryError, ImportError)
    try:
        yield
    except Exception as error:
        if not (isinstance(error, kinds) or (ValueError in kinds and _is_gymnasiums(error))):
            raise
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}." if named else _one_line(error)  # type: ignore[attr-defined]
        raise CommandError(message or type(error).__name__) from error


def show_warning(message: object, *origin: Any, **more: Any) -> None:
    print(f"warning: {_one_line(message)}", file=sys.stderr)


def _encodable(text: str) -> str:
    """Escape what stdout's encoding lacks, as Python does on stderr."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str) -> None:
    """Print lines. If the reader has gone, as `head` does, the command finishes its work without them."""
    try:
        sys.stdout.write("".join(f"{_encodable(line)}\n" for line in lines))
        sys.stdout.flush()
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def say_json(figures: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    say(json.dumps(_finite(figures), indent=2))


def stdout_kept_for_json(wanted: bool) -> AbstractContextManager[Any]:
    """With --json, whatever else is printed, by an environment too, goes to stderr."""
    return redirect_stdout(sys.stderr) if wanted else nullcontext()


def printable(text: object) -> str:
    """The user's text, with line breaks and terminal codes escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def number(value: float) -> str:
    return f"{value:.2g}" if 0 < abs(value) < 1 else f"{value:,.1f}"


def size(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cut_note(count: int | None) -> str:
    """What follows a mean score that includes `count` unfinished episodes, or an unknown number of them."""
    if count is None:
        return ", perhaps with some cut at a step limit"
    return f", with {count:,} cut at the step limit" if count else ""


def scores(values: list[float], *, are_marked: bool = True) -> str:
    mean = sum(values) / len(values)
    cut = sum(cut_flags(values)) if are_marked else None
    episodes = counted(len(values), "full episode" if cut == 0 else "episode")
    return f"{number(mean)} over {episodes} (from {min(values):,.6g} to {max(values):,.6g}){cut_note(cut)}"


def scores_for_json(values: list[float]) -> dict[str, Any]:
    return {"scores": values, "cut": cut_flags(values)}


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


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Print aligned columns. `right` lists those that hold numbers."""
    cells = [[_encodable(printable(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        )
        say("  ".join(padded).rstrip())
