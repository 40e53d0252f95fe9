"""What every buffer tells of its memory."""

import numpy as np

from replaybank.buffers.observations import Observations


class Accounted:
    """Counts the observation stores and every array that is an attribute of the buffer."""

    _stored: Observations | None

    def _arrays(self) -> dict[str, int]:
        arrays = {name.lstrip("_"): x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return {name: array.nbytes for name, array in arrays.items() if array.dtype != object}

    def memory_report(self) -> dict[str, int]:
        """The bytes that the buffer holds, by part. The names of the parts are for people, and may change."""
        report = dict(self._stored.memory() if self._stored else {}) | self._arrays()
        if mirrors := getattr(self, "_mirrors", None):
            report["device copy"] = mirrors.nbytes
        return report

    @property
    def nbytes(self) -> int:
        """All the memory that the buffer holds, spare room included."""
        return sum(self.memory_report().values())

    @property
    def plain_nbytes(self) -> int:
        """What a buffer of this capacity takes as plain arrays, which is how SB3 keeps it."""
        copies = 2 if getattr(self, "optimize_memory_usage", False) else 1
        return (self._stored.plain_bytes // copies if self._stored else 0) + sum(self._arrays().values())
