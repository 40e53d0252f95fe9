"""Choosing sequences of consecutive steps.

A step is named by the place of its observation: `2 * number` for a transition, and `2 * number + 1` for the
closing step that follows the last transition of an episode.
"""

from collections.abc import Callable

import numpy as np

from replaybank import _core
from replaybank.sampling.chain import Chain

# Starts are drawn at random and redrawn until they fit, which takes the same time however much is held.
# After this many rounds, so few fit that it is quicker to list them all.
_ROUNDS = 32
_ALL = np.zeros(0, np.int64)


def _fitting_starts(chain: Chain, length: int, cross: bool, members: np.ndarray, oldest: int) -> np.ndarray:
    room = _core.sequence_room(chain, cross, members, oldest)
    if len(members):
        is_outside = np.ones(len(room) // 2, bool)
        is_outside[members - oldest] = False
        room[is_outside.repeat(2)] = 0
    if (longest := int(room.max())) < length:
        where, other = ("", "") if cross else (" inside one episode", ", pass cross_episodes=True,")
        where += " among the newest transitions" * (oldest > chain.oldest)
        raise ValueError(
            f"There is no sequence of length {length}{where}: the longest has {longest} steps. "
            f"Ask for a shorter one{other} or add more steps."
        )
    return 2 * oldest + np.flatnonzero(room >= length)


def draw(
    chain: Chain,
    batch_size: int,
    length: int,
    cross: bool,
    rng: np.random.Generator,
    propose: Callable[[int], np.ndarray],
    scaled_priorities: Callable[[np.ndarray], np.ndarray] | None = None,
    members: np.ndarray = _ALL,
    oldest: int = 0,
) -> np.ndarray:
    """The places of `batch_size` sequences. Every sequence that exists is equally likely.

    `propose(n)` draws n transitions. If it does so by priority, `scaled_priorities(numbers)` gives those,
    and a closing step has that of the transition before it. With `members`, which rise, no step is of another
    transition. Nor is any of one before `oldest`.
    """
    oldest = max(oldest, chain.oldest)
    held = chain.count - oldest
    starts = _fitting_starts(chain, length, cross, members, oldest) if length > held else None
    steps = np.empty((batch_size, length), np.int64)
    done = 0
    for _ in range(_ROUNDS if starts is None else 0):
        size = batch_size - done
        places = 2 * propose(size)
        if cross or length == 1:  # only then can a sequence begin with a closing step
            places += rng.random(size) < 0.5
        done += _core.fill_sequences(chain, places, cross, members, steps[done:])
        if done == batch_size:
            return steps
    starts = _fitting_starts(chain, length, cross, members, oldest) if starts is None else starts
    weights = scaled_priorities(starts >> 1).astype(np.float64) if scaled_priorities else None
    chosen = rng.choice(starts, batch_size - done, p=None if weights is None else weights / weights.sum())
    _core.fill_sequences(chain, chosen, cross, members, steps[done:])
    return steps
