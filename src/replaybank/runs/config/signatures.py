"""What a constructor's signature says about its arguments, also where its annotations are only text."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from replaybank.runs.config.settings import shown
from replaybank.runs.config.values import meant_as


def parameters(function: Callable[..., Any], skip: Sequence[str] = ()) -> dict[str, Any]:
    """The annotation of each argument. The name `**` stands for any others that the function takes."""
    found = {}
    for name, each in inspect.signature(function).parameters.items():
        if name in skip or name.startswith("_") or each.kind is each.VAR_POSITIONAL:
            continue
        key = "**" if each.kind is each.VAR_KEYWORD else name
        found[key] = Any if each.annotation is each.empty else each.annotation
    return found


def as_annotated(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with lists and texts made into the tuples, arrays, numbers and booleans that `function` wants.

    An argument with no annotation is taken to want a boolean or a number if its default is one.
    """
    known: dict[str, inspect.Parameter] = {}
    for each in getattr(function, "__mro__", [function]):
        try:
            own = inspect.signature(each).parameters
        except (ValueError, TypeError):  # Compiled code may have no signature.
            break
        known = dict(own) | known
        if all(one.kind is not one.VAR_KEYWORD for one in own.values()):  # **kwargs go to the parent.
            break
    return {name: _converted(x, known[name]) if name in known else x for name, x in given.items()}


def _outer_types(annotation: Any) -> set[str]:
    """It is read as text, since a postponed annotation may name things that its module never imports."""
    text = re.sub(r"\b(?:optional|union)\[", "", str(annotation).lower())
    count = 1
    while count:
        text, count = re.subn(r"\[[^\[\]]*\]", "", text)
    return set(re.findall(r"\w+", text))


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    annotated = parameter.annotation is not parameter.empty
    if isinstance(value, str):
        types = _outer_types(parameter.annotation if annotated else type(parameter.default))
        if types & {"any", "literal"}:
            return value
        kinds = [kind for kind in (str, bool, int, float) if kind.__name__ in types]
        meant = meant_as(kinds, value)
        only_bool = annotated and types - {"class", "typing", "none"} == {"bool"}
        if only_bool and isinstance(meant, str):  # Any text would count as true.
            raise ValueError(f"{parameter.name} must be true or false, not {shown(value)}.")
        return meant
    types = _outer_types(parameter.annotation)
    if not isinstance(value, list) or types & {"list", "sequence", "iterable", "collection", "any"}:
        return value
    if "tuple" in types:
        return tuple(value)
    return np.array(value) if "ndarray" in types else value
