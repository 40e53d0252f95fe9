"""A fair comparison of a buffer's memory with SB3's, however full it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# These parts grow with what is stored. The others are arrays with a slot for each transition, as SB3's are.
_GROWING = ("frames", "tile dictionary", "index", "working memory", "infos", "device copy")


@dataclass(frozen=True)
class MemoryUse:
    """What is "in use" leaves out the empty slots of both, which take no memory until they are written."""

    transitions: int
    capacity: int
    nbytes: int
    nbytes_in_use: int
    sb3_nbytes: int
    sb3_nbytes_in_use: int

    @classmethod
    def of(cls, buffer: Any, transitions: int, capacity: int) -> "MemoryUse":
        return cls.of_parts(buffer.memory_report(), int(buffer.plain_nbytes), transitions, capacity)

    @classmethod
    def of_parts(cls, report: Mapping[str, int], plain: int, transitions: int, capacity: int) -> "MemoryUse":
        nbytes = int(sum(report.values()))
        grown = int(sum(report.get(part, 0) for part in _GROWING))
        in_use = grown + (nbytes - grown) * transitions // capacity
        return cls(transitions, capacity, nbytes, in_use, plain, plain * transitions // capacity)
