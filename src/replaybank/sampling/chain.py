"""How transitions join into episodes. `cpp/sampling/chain.h` describes the flags and the links."""

from typing import Any, Protocol

from replaybank._core import BROKEN, CUT, DONE, ENDS, FIRST, TERMINATED, TRUNCATED, UNFINISHED

__all__ = ["BROKEN", "CUT", "DONE", "ENDS", "FIRST", "NONE", "TERMINATED", "TRUNCATED", "UNFINISHED", "Chain"]

NONE = -1


class Chain(Protocol):
    """What the samplers read of a ring, under its lock: the newest `most_held` of `count` transitions."""

    count: int
    most_held: int
    index: Any  # with `flags`, `links`, `back_links` and `n_envs`
    rewards: Any

    @property
    def oldest(self) -> int: ...
