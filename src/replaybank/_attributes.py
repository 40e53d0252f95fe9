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


class Measured:
    """The sizes that every buffer reports."""

    def _stored_memory(self) -> dict[str, int]:
        """What it holds besides the arrays among its attributes."""
        raise NotImplementedError

    def _stored_plain_bytes(self) -> int:
        """The same, as plain arrays."""
        raise NotImplementedError

    def memory_report(self) -> dict[str, int]:
        """Break `nbytes` down by part.

        :returns: the bytes of each part, by a name that may change between releases
        """
        return self._stored_memory() | array_bytes(self)

    @property
    def nbytes(self) -> int:
        """All the memory that the buffer holds, spare room included."""
        return sum(self.memory_report().values())

    @property
    def plain_nbytes(self) -> int:
        """What a buffer of this capacity takes as plain arrays, which is how SB3 keeps it."""
        return self._stored_plain_bytes() + sum(array_bytes(self).values())
