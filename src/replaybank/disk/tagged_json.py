"""Info dicts, with their arrays and tuples, as bytes that hold data and no code."""

import base64
import json
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaybank import _saved


def nbytes(value: Any) -> int:
    """An estimate of the memory behind infos. Keys are shared between dicts, and are left out."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    viewed = value.nbytes if isinstance(value, np.ndarray) and value.base is not None else 0
    return sys.getsizeof(value) + viewed + sum(map(nbytes, inner))


def _tagged(value: Any) -> Any:
    """`value` in JSON's terms. Every container is a list that begins with its type."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return [tag, value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", *([_tagged(key), _tagged(item)] for key, item in value.items())]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(_tagged, value)]
    raise ValueError(
        f"An info dict holds a {type(value).__name__}, but a snapshot holds only numbers, text, arrays, "
        "lists and dicts. Drop it from the infos, or pickle the buffer with save_replay_buffer."
    )


def _untagged(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    tag, *items = node
    if tag == "dict":
        return {_untagged(key): _untagged(item) for key, item in items}
    if tag in ("array", "scalar"):
        dtype, shape, text = items
        array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        return array if tag == "array" else array[()]
    return {"list": list, "tuple": tuple}[tag](map(_untagged, items))


def encode(infos: list[Any]) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(_tagged(infos)).encode(), np.uint8)


def decode(data: NDArray[np.uint8]) -> list[Any]:
    try:
        infos = _untagged(json.loads(data.tobytes()))
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError, RecursionError):
        infos = None
    _saved.expect(isinstance(infos, list), "its info dicts cannot be read")
    return infos
