"""How transitions join into episodes. `cpp/sampling/chain.h` describes the flags and the links."""

from typing import Any, Protocol

import numpy as np

from replaybank._core import BROKEN, CUT, DONE, ENDS, FIRST, NO_FINAL, TERMINATED, TRUNCATED, UNFINISHED

__all__ = [
    "BROKEN", "CUT", "DONE", "ENDS", "FIRST", "NONE", "NO_FINAL", "TERMINATED", "TRUNCATED", "UNFINISHED",
    "Chain", "is_dead_end",
]  # fmt: skip

NONE = -1


class Chain(Protocol):
    """What the samplers read of a ring, under its lock: the newest `most_held` of `count` transitions."""

    count: int
    most_held: int
    index: Any  # with `flags`, `links`, `back_links` and `n_envs`
    rewards: Any
    discounts: Any
    schema: Any
    has_plain_sums: bool  # whether each step has one reward, and no discount of its own

    @property
    def oldest(self) -> int: ...


def is_dead_end(flags: np.ndarray) -> np.ndarray:
    """Whether the episode went on from each transition to an observation that is not known."""
    return flags & (NO_FINAL | TERMINATED) == NO_FINAL
