"""Reads the values of `--set`, `--env-arg` and `--config`: YAML 1.2, with no code run, as plain JSON data."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml
import yamlcore
from yaml.constructor import BaseConstructor, SafeConstructor

from replaybank.runs.config.settings import shown
from replaybank.runs.config.values import MOST_LEVELS, MOST_VALUES, merged, nested, plain

_MOST_BYTES = 1 << 20


class _Loader(yamlcore.CoreLoader):
    """YAML 1.2, with the `<<` that rl-zoo3's files use, and with Python's `None` for null."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:  # Once `<<` is applied, a repeated key is an override.
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        SafeConstructor.flatten_mapping(self, node)
        if len(node.value) > MOST_VALUES:  # Each `<<` can multiply the size.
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
        raise ValueError(f"{source} is nested too deeply. Use at most {MOST_LEVELS} levels.") from None
    except (ValueError, LookupError) as error:  # from a tag that does not fit its value
        raise ValueError(f"{source} is not plain YAML: {error}.{advice}") from error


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
