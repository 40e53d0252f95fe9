"""What a caller asks of a format's reader, and the rules that the readers share."""

import json
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaybank.bank.bookkeeping import metas
from replaybank.bank.making import flat
from replaybank.schema.schema import free_name


class NotBytes(Exception):
    """An image of floats holds other values than 0 to 255, so the reading starts again and keeps them."""

    def __init__(self, key: str) -> None:
        self.key = key


def _picked(obs: Any, keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    entries = obs if isinstance(obs, dict) else {}
    wanted: dict[str, list[str]] = {}
    for key in keys:
        name, _, inner = key.partition("/")
        if name not in entries:
            has = f"It has {[prefix + each for each in entries]}" if entries else "It is a single array"
            raise ValueError(f"The observation has no key {prefix + key!r}. {has}. Change keys.")
        wanted.setdefault(name, []).append(inner)
    return {
        name: part if "" in wanted[name] else _picked(part, wanted[name], f"{prefix}{name}/")
        for name, part in entries.items()
        if name in wanted
    }


@dataclass
class Request:
    keys: Collection[str] | None
    time_limit: int | None
    has_space: bool  # the caller gave the observation space
    bar: Any = None
    float_images: set[str] = field(default_factory=set)
    _told: set[str] = field(default_factory=set)

    def expect(self, episodes: int) -> None:
        """Give the progress bar its end."""
        self.bar.reset(episodes)

    def picked(self, obs: Any) -> Any:
        return obs if self.keys is None else _picked(obs, self.keys)

    def warn(self, path: Path, message: str) -> None:
        """Once, however many episodes it holds for."""
        if message not in self._told:
            self._told.add(message)
            warnings.warn(f"{path}: {message}", stacklevel=2)

    def meta(self, path: Path, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """As JSON values, and without the largest if they pass a bank's limit."""
        meta = metas.as_json(dict(attributes))
        while len(json.dumps(meta, separators=(",", ":"))) > metas.MAX_BYTES:
            largest = max(meta, key=lambda key: len(json.dumps(meta[key])))
            del meta[largest]
            self.warn(
                path, f"{largest!r} is left out of each meta that it takes past {metas.MAX_BYTES:,} bytes."
            )
        return meta


def as_fields(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """With `_` after each name that a field cannot have."""
    return {free_name(name, arrays): part for name, part in arrays.items()}


def before_and_after(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays with a row for each of T + 1 observations, as the fields `name` and `next_name` of T steps."""
    fields = {name: flat.rows_of(part, 0, -1) for name, part in arrays.items()}
    for name, part in arrays.items():
        after = f"next_{name}"
        while after in fields:
            after += "_"
        fields[after] = flat.rows_of(part, 1, None)
    return fields


def whole(arrays: Any, rows: int, reason: str) -> Any:
    """Read nested arrays, which must each have so many rows."""
    nested = flat.cursors("an array", arrays)
    flat.check_rows(nested, rows, reason)
    return flat.take(nested, rows)


def required(arrays: dict[str, Any], name: str, owner: str) -> Any:
    """Take an entry out of `arrays`."""
    if name not in arrays:
        raise ValueError(f"{owner} has no {name!r}, only {list(arrays)}.")
    return arrays.pop(name)
