"""A schema's `compression`, from the names that a buffer takes. Most are those of sb3-extra-buffers."""

import re
from collections.abc import Mapping
from typing import Any

import zstandard

from replaybank.codec.packed import DEFAULT_LEVEL

_NAMES = ("auto", "none", "zstd", "rle", "rle-old", "rle-jit", "gzip", "igzip", "lz4-frame", "lz4-block")
_METHOD = re.compile(rf"({'|'.join(_NAMES)})(?:/?(-?[0-9]{{1,6}}))?")


def parse_method(method: str | None, compression_kwargs: Mapping[str, Any] | None = None) -> str:
    """Reduce a codec name to `auto`, `none`, or `zstd` with its level. All are lossless."""
    match = _METHOD.fullmatch("none" if method is None else str(method))
    if match is None:
        raise ValueError(
            f"Unknown compression_method {method!r}. Leave it out, or use one of {', '.join(_NAMES)}, "
            "with a level if you like, as in zstd3."
        )
    name, level = match.groups()
    if name != "zstd":
        return "none" if name == "none" else "auto"
    level = int(level or (compression_kwargs or {}).get("compresslevel", DEFAULT_LEVEL))
    if not -(1 << 17) <= level <= zstandard.MAX_COMPRESSION_LEVEL:
        raise ValueError(f"zstd has no level {level}. Its highest is {zstandard.MAX_COMPRESSION_LEVEL}.")
    return f"zstd{level}"
