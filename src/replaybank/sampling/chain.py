"""How transitions join into episodes. `cpp/sampling/chain.h` describes the marks and the links."""

from typing import Any, Protocol

import numpy as np

from replaybank._core import BROKEN, CUT, DONE, ENDS, FIRST, TERMINATED, TRUNCATED, UNFINISHED

__all__ = ["BROKEN", "CUT", "DONE", "ENDS", "FIRST", "NONE", "TERMINATED", "TRUNCATED", "UNFINISHED", "Chain"]

NONE = -1


def sb3_marks(dones: np.ndarray, timeouts: np.ndarray) -> np.ndarray:
    """The marks that SB3's `dones` and `timeouts` stand for."""
    return np.where(timeouts != 0, TRUNCATED, np.where(dones != 0, TERMINATED, 0)).astype(np.uint8)


class Chain(Protocol):
    """What the samplers read of a ring, under its lock: the newest `most_held` of `count` transitions."""

    count: int
    most_held: int
    boundaries: Any  # with `marks`, `links`, `back_links` and `n_envs`
    rewards: Any

    @property
    def oldest(self) -> int: ...
