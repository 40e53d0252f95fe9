"""How transitions join into episodes, in the form that the samplers read.

Transition `n` has the byte `marks[n % len(marks)]`. While the environments have all stepped together, `links`
is empty and the same environment's next transition is `n + n_envs`. Otherwise it is `n + links[n %
len(marks)]`, where 0 means that there is none yet.
"""

from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import inline

FIRST = 1  # the first transition of its episode
TERMINATED, TRUNCATED = 2, 4  # as the environment said
CUT = 8  # the caller said that what follows is unrelated
BROKEN = 16  # the environment's next observation was not this transition's `next_obs`
UNFINISHED = 32  # with CUT: it was cut when it was copied, so its episode is not whole
DONE = TERMINATED | TRUNCATED
ENDS = DONE | CUT | BROKEN
NONE = -1


def sb3_marks(dones: np.ndarray, timeouts: np.ndarray) -> np.ndarray:
    """The marks that SB3's `dones` and `timeouts` stand for."""
    return np.where(timeouts != 0, TRUNCATED, np.where(dones != 0, TERMINATED, 0)).astype(np.uint8)


class Chain(NamedTuple):
    """The transitions from `oldest` to `count`. Kernels take its members as separate arguments."""

    marks: np.ndarray
    links: np.ndarray
    n_envs: int
    oldest: int
    count: int  # type: ignore[assignment]


@inline
def predecessor(number: int, marks: np.ndarray, back: np.ndarray, n_envs: int, oldest: int) -> int:
    """The transition before this one in its episode, or NONE. `back` is like `links`, the other way."""
    slot = number % len(marks)
    step = int(back[slot]) if len(back) else n_envs
    if marks[slot] & FIRST or not 0 < step <= number - oldest:
        return NONE
    return NONE if marks[(number - step) % len(marks)] & ENDS else number - step


@inline
def successor(number: int, slot: int, links: np.ndarray, n_envs: int, count: int) -> int:
    """The same environment's next transition, or NONE."""
    step = int(links[slot]) if len(links) else n_envs
    return number + step if 0 < step < count - number else NONE
