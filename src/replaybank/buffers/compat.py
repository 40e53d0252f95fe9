"""The arguments that programs written for sb3-extra-buffers pass."""

import re
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import zstandard
from numpy.typing import DTypeLike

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


def find_buffer_dtypes(
    obs_shape: int | tuple[int, ...], elem_dtype: DTypeLike = np.uint8, compression_method: str = "rle"
) -> dict[str, Any]:
    """Make a value for a buffer's `dtypes`, for programs written for sb3-extra-buffers.

    Our buffers need none: they always keep the observation space's dtype.

    :param obs_shape: the shape of an observation, or its number of elements
    :param elem_dtype: its dtype
    :param compression_method: only checked
    :returns: a dict with the keys `elem_type` and `runs_type`
    :raises ValueError: if `compression_method` is unknown

    Example::

        assert find_buffer_dtypes((4, 84, 84))["elem_type"] is np.uint8
    """
    parse_method(compression_method)
    length = prod(obs_shape) if isinstance(obs_shape, tuple | list) else obs_shape
    return {"elem_type": elem_dtype, "runs_type": np.min_scalar_type(length).type}
