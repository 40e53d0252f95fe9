"""What the buffers do with their own attributes, and with those that a user's subclass adds."""

from typing import Any

import numpy as np
import torch as th

from replaybank.device.torch_backend import find_device

_OWN = "_own_attributes"


def array_bytes(buffer: object) -> dict[str, int]:
    """The size of each attribute that is an array of numbers."""
    arrays = {name.lstrip("_"): x for name, x in vars(buffer).items() if isinstance(x, np.ndarray)}
    return {name: array.nbytes for name, array in arrays.items() if array.dtype != object}


def note_own(buffer: object, foreign: set[str]) -> None:
    """Call it at the end of `__init__`, with the attributes that the buffer had at its start."""
    vars(buffer)[_OWN] = frozenset(vars(buffer).keys() - foreign | {_OWN})


def foreign(buffer: object) -> dict[str, Any]:
    """The attributes that our `__init__` did not make. A pickle keeps them as they are."""
    return {name: value for name, value in vars(buffer).items() if name not in getattr(buffer, _OWN)}


def present_device(name: str) -> th.device:
    """The device that a pickle names, or the CPU if it cannot be used on this machine."""
    try:
        find_device(name)
    except (ValueError, MemoryError):
        return th.device("cpu")
    return th.device(name)
