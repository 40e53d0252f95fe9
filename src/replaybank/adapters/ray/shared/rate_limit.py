"""Who has to wait, by the rule of Reverb's `SampleToInsertRatio`.

The *lead* of the writers is `(inserted - min_size) * samples_per_insert - sampled`, and is to stay within
`tolerance` of zero. Reverb takes and gives one item at a time. Here a chunk goes in whole if its first
transition may, and a batch that does not fit comes out once the writers have to wait. So one side can always
go on, however long the chunks and large the batches are.
"""

import math
from numbers import Real
from typing import Any, NamedTuple

from replaybank._arguments import NotANumberError, size

_USUAL_CHUNK = 256


def _finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise NotANumberError(f"{name} must be a number or None, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value!r}. For no limit, leave out samples_per_insert.")
    return float(value)


class RateLimit(NamedTuple):
    samples_per_insert: float | None
    min_size: int
    tolerance: float

    @classmethod
    def checked(cls, samples_per_insert: Any, min_size: Any, tolerance: Any) -> "RateLimit":
        min_size = size("min_size", min_size, 1, 1 << 60)
        if samples_per_insert is None:
            if tolerance is not None:
                raise ValueError(
                    "tolerance limits nothing without samples_per_insert. Give both, or neither."
                )
            return cls(None, min_size, math.inf)
        ratio = _finite("samples_per_insert", samples_per_insert)
        if ratio <= 0:
            raise ValueError(f"samples_per_insert must be above 0, or None for no limit, not {ratio:g}.")
        if tolerance is None:
            return cls(ratio, min_size, max(ratio * min_size / 10, ratio * _USUAL_CHUNK, _USUAL_CHUNK))
        if _finite("tolerance", tolerance) < max(ratio, 1):
            raise ValueError(
                f"tolerance={tolerance!r} would deadlock: one insert or one sample would exceed it. Give at "
                f"least {max(ratio, 1):g}, or leave it out."
            )
        return cls(ratio, min_size, float(tolerance))

    def samples_due(self, inserted: int) -> float:
        """The samples at which neither side leads."""
        return (inserted - self.min_size) * (self.samples_per_insert or 0)

    def room(self, inserted: int, sampled: int) -> float:
        """How many more transitions may be inserted."""
        if self.samples_per_insert is None:
            return math.inf
        return self.min_size + (sampled + self.tolerance) // self.samples_per_insert - inserted

    def may_sample(self, inserted: int, sampled: int, samples: int) -> bool:
        ratio, min_size, tolerance = self
        if inserted < min_size:
            return False
        if ratio is None or sampled + samples <= (inserted - min_size) * ratio + tolerance:
            return True
        return self.room(inserted, sampled) <= 0
