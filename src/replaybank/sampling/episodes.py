"""Listing the episodes, and the transitions of each."""

from typing import NamedTuple

import numpy as np

from replaybank import _core
from replaybank.sampling.chain import ENDS, FIRST, UNFINISHED, Chain


class Spans(NamedTuple):
    """Every episode that is held in whole or in part, in the order of their first transitions."""

    firsts: np.ndarray
    lasts: np.ndarray
    lengths: np.ndarray
    began: np.ndarray  # its first transition is held
    ended: np.ndarray


def spans(chain: Chain, oldest: int = 0) -> Spans:
    """With `oldest`, the transitions before it count as gone."""
    flags = chain.index.flags
    capacity = len(flags)
    found = _core.episode_spans(chain, oldest)
    if len(found) > np.count_nonzero(flags[: chain.count] & ENDS) + len(chain.index.newest):
        raise ValueError("The saved data is damaged: its transitions do not join into episodes.")
    firsts, lasts, lengths = found.T.copy()
    endings = flags[lasts % capacity]
    ended = (endings & ENDS != 0) & (endings & UNFINISHED == 0)
    return Spans(firsts, lasts, lengths, flags[firsts % capacity] & FIRST != 0, ended)


def starts(chain: Chain, oldest: int) -> np.ndarray:
    """The transitions from `oldest` on that began an episode. It reads only their flags."""
    flags = chain.index.flags
    slot = oldest % len(flags)
    before_wrap = flags[slot : slot + chain.count - oldest]
    after_wrap = flags[: chain.count - oldest - len(before_wrap)]
    found = [np.flatnonzero(part & FIRST != 0) for part in (before_wrap, after_wrap)]
    return oldest + np.concatenate([found[0], found[1] + len(before_wrap)])


def draw(
    chain: Chain, firsts: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The first transitions and lengths of episodes that have ended, each as likely. There may be none.

    Only the episodes that are drawn from `firsts` are walked. One that is not whole is drawn again.
    """
    drawn = np.zeros(size, np.int64)
    lengths = np.zeros(size, np.int64)
    while len(missing := np.flatnonzero(lengths == 0)):
        if not len(firsts):
            return firsts, firsts
        drawn[missing] = firsts[rng.integers(len(firsts), size=len(missing))]
        distinct, places = np.unique(drawn[missing], return_inverse=True)
        found = _core.finished_lengths(chain, distinct)
        lengths[missing] = found[places]
        if not found.all():
            firsts = np.delete(firsts, firsts.searchsorted(distinct[found == 0]))
    return drawn, lengths


def transitions(chain: Chain, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """In one array, the numbers of the `lengths[i]` transitions that start at each `firsts[i]`."""
    return _core.span_numbers(chain, firsts, lengths)
