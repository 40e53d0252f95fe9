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
_ALL = np.zeros(0, np.int64)


@inline
def _is_among(number: int, members: np.ndarray) -> bool:
    low, high = 0, len(members)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if members[middle] <= number else (low, middle)
    return high == 0 or members[low] == number


@inline
def _next_step(
    place: int,
    marks: np.ndarray,
    links: np.ndarray,
    n_envs: int,
    count: int,
    cross: bool,
    members: np.ndarray,
) -> int:
    number, closing = place >> 1, place & 1
    slot = number % len(marks)
    if not closing and marks[slot] & ENDS:
        return place + 1
    following = successor(number, slot, links, n_envs, count)
    if following == NONE or (closing and not (cross and marks[following % len(marks)] & FIRST)):
        return NONE
    return 2 * following if not closing or _is_among(following, members) else NONE


@kernel
def _walk(
    starts: np.ndarray,
    marks: np.ndarray,
    links: np.ndarray,
    n_envs: int,
    count: int,
    cross: bool,
    members: np.ndarray,
    steps: np.ndarray,
    done: int,
) -> int:
    """Fill a row of `steps`, from row `done` on, for each start that fits. Gives the rows now filled."""
    for place in starts:
        if place & 1 and not marks[(place >> 1) % len(marks)] & ENDS:
            continue
        steps[done, 0] = place
        for step in range(1, steps.shape[1]):
            place = steps[done, step] = _next_step(place, marks, links, n_envs, count, cross, members)
            if place == NONE:
                break
        done += place != NONE
    return done


@kernel
def _measure(
    marks: np.ndarray,
    links: np.ndarray,
    n_envs: int,
    oldest: int,
    count: int,
    cross: bool,
    members: np.ndarray,
    room: np.ndarray,
) -> None:
    """Fill `room` with the length of the longest sequence from each place, or 0 where there is no step."""
    for place in range(2 * count - 1, 2 * oldest - 1, -1):
        if place & 1 == 0 or marks[(place >> 1) % len(marks)] & ENDS:
            following = _next_step(place, marks, links, n_envs, count, cross, members)
            room[place - 2 * oldest] = 1 if following == NONE else 1 + room[following - 2 * oldest]


def _fitting_starts(chain: Chain, length: int, cross: bool, members: np.ndarray) -> np.ndarray:
    room = np.zeros(2 * (chain.count - chain.oldest), np.uint32)
    _measure(*chain, cross, members, room)
    if len(members):
        is_outside = np.ones(len(room) // 2, bool)
        is_outside[members - chain.oldest] = False
        room[is_outside.repeat(2)] = 0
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
    propose: Callable[[int], np.ndarray],
    masses: Callable[[np.ndarray], np.ndarray] | None = None,
    members: np.ndarray = _ALL,
) -> np.ndarray:
    """The places of `batch_size` sequences. Every sequence that exists is equally likely.

    `propose(n)` draws n transitions. If it does so by priority, `masses(numbers)` gives those, and a closing
    step has that of the transition before it. With `members`, which rise, no step is of another transition.
    """
    held = chain.count - chain.oldest
    starts = _fitting_starts(chain, length, cross, members) if length > held else None
    steps, done = np.empty((batch_size, length), np.int64), 0
    walk = chain.marks, chain.links, chain.n_envs, chain.count, cross, members, steps
    for _ in range(_ROUNDS if starts is None else 0):
        size = batch_size - done
        places = 2 * propose(size)
        if cross or length == 1:  # only then can a sequence begin with a closing step
            places += rng.random(size) < 0.5
        if (done := _walk(places, *walk, done)) == batch_size:
            return steps
    starts = _fitting_starts(chain, length, cross, members) if starts is None else starts
    weights = masses(starts >> 1).astype(np.float64) if masses else None
    _walk(
        rng.choice(starts, batch_size - done, p=None if weights is None else weights / weights.sum()),
        *walk,
        done,
    )
    return steps
