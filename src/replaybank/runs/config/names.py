"""Finds the class or function that a setting names as `MODULE:NAME`."""

from pkgutil import resolve_name
from typing import Any

from replaybank.runs.config.settings import shown, suggestion


def split(text: str) -> tuple[str, str]:
    """The module, which is empty for a bare name, and the name."""
    module, _, name = text.rpartition(":" if ":" in text else ".")
    return module, name


def find(setting: str, text: str, homes: tuple[str, ...] = ()) -> Any:
    """Import `MODULE:NAME` or `MODULE.NAME`. A bare `NAME` is looked up in the modules `homes`."""
    module, name = split(text)
    if "(" in text:
        raise ValueError(
            f"{setting} needs Python to be evaluated, which replaybank never does: {shown(text)}. "
            "Write it as MODULE:NAME."
        )
    if not all(part.isidentifier() for part in [name, *(module.split(".") if module or not homes else ())]):
        raise ValueError(f"{setting} must be written MODULE:NAME, not {shown(text)}.")
    try:
        modules = [resolve_name(each) for each in ([module] if module else homes)]
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{setting} {text} cannot be imported: {error}.") from error
    for each in modules:
        if callable(found := getattr(each, name, None)):
            return found
    known = [known for each in modules for known in dir(each) if not known.startswith("_")]
    raise ValueError(f"{setting}: {module or ' or '.join(homes)} has no {name}. {suggestion(name, known)}")
