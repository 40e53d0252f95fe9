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


def transitions(chain: Chain, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """In one array, the numbers of the `lengths[i]` transitions that start at each `firsts[i]`."""
    return _core.span_numbers(chain, firsts, lengths)
