"""Reads the values of `--set`, `--env-arg` and `--config`: YAML 1.2, with no code run, as plain JSON data."""

import ast
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
import yamlcore
from yaml.constructor import BaseConstructor, SafeConstructor

from replaybank.runs.settings import shown

_MOST_BYTES, _MOST_VALUES, _MOST_LEVELS = 1 << 20, 10_000, 20
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Loader(yamlcore.CoreLoader):
    """YAML 1.2, with the `<<` that rl-zoo3's files use, and with Python's `None` for null."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:  # Once `<<` is applied, a repeated key is an override.
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        SafeConstructor.flatten_mapping(self, node)
        if len(node.value) > _MOST_VALUES:  # Each `<<` can multiply the size.
            raise yaml.MarkedYAMLError(None, None, "this mapping is too large", node.start_mark)

    def construct_mapping(self, node: yaml.Node, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
        return BaseConstructor.construct_mapping(self, node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_Loader.add_constructor("tag:yaml.org,2002:merge", SafeConstructor.construct_yaml_str)  # when it is no key
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])
_Loader.add_constructor("tag:yaml.org,2002:null", SafeConstructor.construct_yaml_null)


def _document(text: bytes) -> Any:
    return yaml.load(text, _Loader)


def _value(text: str) -> Any:
    """A list, a mapping or quoted text by its first character, and otherwise one scalar, taken whole."""
    if not text.startswith(("[", "{", '"', "'")):
        loader = _Loader("")
        node = yaml.ScalarNode(loader.resolve(yaml.ScalarNode, text, (True, False)), text)
    else:
        loader = _Loader(text)
        node = loader.get_single_node()
        if getattr(node, "flow_style", True) is False or node.end_mark.index < len(text):
            raise ValueError("it goes on after its closing bracket or quote")
    return loader.construct_document(node)


def _load(read: Callable[[Any], Any], text: str | bytes, source: str) -> Any:
    advice = (
        "" if isinstance(text, bytes) else " If it is text, put it in quotes, and quote those for the shell."
    )
    try:
        return read(text)
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8."
        ) from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}," if mark and isinstance(text, bytes) else ""
        raise ValueError(f"{source}{line} is not plain YAML: {error.problem}.{advice}") from error
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply. Use at most {_MOST_LEVELS} levels.") from None
    except (ValueError, LookupError) as error:  # from a tag that does not fit its value
        raise ValueError(f"{source} is not plain YAML: {error}.{advice}") from error


def plain(name: str, value: Any) -> Any:
    """A copy of `value` that JSON holds exactly. It refuses YAML aliases that expand without end."""
    counter = count()

    def copy(item: Any, depth: int) -> Any:
        if next(counter) > _MOST_VALUES or depth > _MOST_LEVELS:
            raise ValueError(
                f"{name} is too large, is nested too deeply, or contains itself. Use at most "
                f"{_MOST_VALUES:,} values, in {_MOST_LEVELS} levels."
            )
        if isinstance(item, dict) and all(isinstance(key, str) for key in item):
            return {key: copy(each, depth + 1) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [copy(each, depth + 1) for each in item]
        if not isinstance(item, str | int | float | None):
            raise ValueError(f"{name} may hold only numbers, text, lists, and mappings whose keys are text.")
        return item

    return copy(value, 0)


def read_file(path: Path) -> dict[Any, Any]:
    with path.open("rb") as file:  # From bytes, PyYAML finds the encoding by the byte-order mark.
        text = file.read(_MOST_BYTES + 1)
    if len(text) > _MOST_BYTES:
        raise ValueError(f"{path} is over 1 MB, so it is not a config file.")
    loaded = _load(_document, text, str(path))
    if not isinstance(loaded, dict | None):
        raise ValueError(
            f"{path} must hold lines such as `learning_rate: 1e-4`, with a space after the colon."
        )
    return loaded or {}


def assignments(flag: str, texts: Iterable[str]) -> dict[str, Any]:
    """The nested mapping that these `NAME=VALUE` or `NAME.PART=VALUE` describe. The last one wins."""
    found: dict[str, Any] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise ValueError(f"{flag} needs NAME=VALUE, not {shown(text)}.")
        found = merged(found, nested(name, plain(name, _load(_value, value, f"The value of {flag} {name}"))))
    return found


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
