"""What the buffers do with their own attributes, and with those that a user's subclass adds."""

from typing import Any

import numpy as np

_OWN = "_own_attributes"


def array_bytes(buffer: object) -> dict[str, int]:
    """The size of each attribute that is an array of numbers."""
    arrays = {name.lstrip("_"): x for name, x in vars(buffer).items() if isinstance(x, np.ndarray)}
    return {name: array.nbytes for name, array in arrays.items() if array.dtype != object}


def note_own(buffer: object, added: set[str]) -> None:
    """Call it at the end of `__init__`, with the attributes that the buffer had at its start."""
    vars(buffer)[_OWN] = frozenset(vars(buffer).keys() - added | {_OWN})


def added(buffer: object) -> dict[str, Any]:
    """The attributes that our `__init__` did not make. A pickle keeps them as they are."""
    return {name: value for name, value in vars(buffer).items() if name not in getattr(buffer, _OWN)}
