"""Choosing sequences of consecutive steps.

A step is named by the place of its observation: `2 * number` for a transition, and `2 * number + 1` for the
closing step that follows the last transition of an episode.
"""

from collections.abc import Callable

import numpy as np

from replaybank.codec.machine import inline, kernel
from replaybank.sampling.chain import ENDS, FIRST, NONE, Chain, successor

# Starts are drawn at random and redrawn until they fit, which takes the same time however much is held.
# After this many rounds, so few fit that it is quicker to list them all.
_ROUNDS = 32


@inline
def _next_step(place: int, marks: np.ndarray, links: np.ndarray, n_envs: int, count: int, cross: bool) -> int:
    number, closing = place >> 1, place & 1
    slot = number % len(marks)
    if not closing and marks[slot] & ENDS:
        return place + 1
    following = successor(number, slot, links, n_envs, count)
    if following == NONE or (closing and not (cross and marks[following % len(marks)] & FIRST)):
        return NONE
    return 2 * following


@kernel
def _walk(
    starts: np.ndarray,
    marks: np.ndarray,
    links: np.ndarray,
    n_envs: int,
    count: int,
    cross: bool,
    steps: np.ndarray,
    done: int,
) -> int:
    """Fill a row of `steps`, from row `done` on, for each start that fits. Gives the rows now filled."""
    for place in starts:
        if place & 1 and not marks[(place >> 1) % len(marks)] & ENDS:
            continue
        steps[done, 0] = place
        for step in range(1, steps.shape[1]):
            place = steps[done, step] = _next_step(place, marks, links, n_envs, count, cross)
            if place == NONE:
                break
        done += place != NONE
    return done


@kernel
def _measure(
    marks: np.ndarray, links: np.ndarray, n_envs: int, oldest: int, count: int, cross: bool, room: np.ndarray
) -> None:
    """Fill `room` with the length of the longest sequence from each place, or 0 where there is no step."""
    for place in range(2 * count - 1, 2 * oldest - 1, -1):
        if place & 1 == 0 or marks[(place >> 1) % len(marks)] & ENDS:
            following = _next_step(place, marks, links, n_envs, count, cross)
            room[place - 2 * oldest] = 1 if following == NONE else 1 + room[following - 2 * oldest]


def _fitting_starts(chain: Chain, length: int, cross: bool) -> np.ndarray:
    room = np.zeros(2 * (chain.count - chain.oldest), np.uint32)
    _measure(*chain, cross, room)
    if (longest := int(room.max())) < length:
        where, other = ("", "") if cross else (" inside one episode", ", pass cross_episodes=True,")
        raise ValueError(
            f"There is no sequence of length {length}{where}: the longest has {longest} steps. "
            f"Ask for a shorter one{other} or add more steps."
        )
    return 2 * chain.oldest + np.flatnonzero(room >= length)


def draw(
    chain: Chain,
    batch_size: int,
    length: int,
    cross: bool,
    rng: np.random.Generator,
    propose: Callable[[int], np.ndarray] | None = None,
    masses: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """The places of `batch_size` sequences. Every sequence that exists is equally likely.

    With priorities, `propose(n)` draws n transitions by theirs, and `masses(numbers)` gives them. A closing
    step has the priority of the transition before it.
    """
    held = chain.count - chain.oldest
    starts = _fitting_starts(chain, length, cross) if length > held else None
    steps, done = np.empty((batch_size, length), np.int64), 0
    walk = chain.marks, chain.links, chain.n_envs, chain.count, cross, steps
    for _ in range(_ROUNDS if starts is None else 0):
        size = batch_size - done
        places = 2 * (propose(size) if propose else rng.integers(chain.oldest, chain.count, size))
        if cross or length == 1:  # only then can a sequence begin with a closing step
            places += rng.random(size) < 0.5
        if (done := _walk(places, *walk, done)) == batch_size:
            return steps
    starts = _fitting_starts(chain, length, cross) if starts is None else starts
    weights = masses(starts >> 1).astype(np.float64) if masses else None
    _walk(
        rng.choice(starts, batch_size - done, p=None if weights is None else weights / weights.sum()),
        *walk,
        done,
    )
    return steps
