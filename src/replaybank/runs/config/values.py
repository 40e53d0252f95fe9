"""A run's settings and hyperparameters as plain JSON data: copying, nesting and merging them."""

import ast
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from typing import Any

from replaybank.runs.config.settings import shown

MOST_VALUES = 10_000
MOST_LEVELS = 20
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def plain(name: str, value: Any) -> Any:
    """A copy of `value` that JSON holds exactly. It refuses YAML aliases that expand without end."""
    counter = count()

    def copy(item: Any, depth: int) -> Any:
        if next(counter) > MOST_VALUES or depth > MOST_LEVELS:
            raise ValueError(
                f"{name} is too large, is nested too deeply, or contains itself. Use at most "
                f"{MOST_VALUES:,} values, in {MOST_LEVELS} levels."
            )
        if isinstance(item, dict) and all(isinstance(key, str) for key in item):
            return {key: copy(each, depth + 1) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [copy(each, depth + 1) for each in item]
        if not isinstance(item, str | int | float | None):
            raise ValueError(f"{name} may hold only numbers, text, lists, and mappings whose keys are text.")
        return item

    return copy(value, 0)


def meant_as(kinds: Collection[Any], value: Any) -> Any:
    """The number or boolean that a text spells, where one of these `kinds` is wanted and text is not.

    To YAML 1.2, `"6000"`, `1_000` and `off` are all text.
    """
    if not isinstance(value, str) or str in kinds:
        return value
    if bool in kinds and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    if int in kinds or float in kinds:
        with suppress(ValueError):
            return int(value)
        with suppress(ValueError):
            number = float(value)
            return int(number) if float not in kinds and number.is_integer() else number
    return value


def nested(name: str, value: Any) -> dict[str, Any]:
    for part in reversed(name.split(".", 8)):
        value = {part: value}
    return value


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `nested`: one entry for each dotted name."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= {f"{name}.{part}": each for part, each in flattened(value).items()}
        else:
            flat[name] = value
    return flat


def merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    both = [name for name in above if isinstance(above[name], dict) and isinstance(below.get(name), dict)]
    return below | above | {name: merged(below[name], above[name]) for name in both}


def python_literal(name: str, text: str) -> Any:
    """The value of rl-zoo3's `"dict(net_arch=[64, 64])"`, which is parsed and never evaluated."""

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "dict" and not node.args:
            return {keyword.arg: read(keyword.value) for keyword in node.keywords}
        return ast.literal_eval(node)

    try:
        value = read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"{name} needs Python to be evaluated, which replaybank never does: {shown(text)}. "
            "Write it as YAML, such as {net_arch: [64, 64], activation_fn: ReLU}."
        ) from None
    return plain(name, value)
