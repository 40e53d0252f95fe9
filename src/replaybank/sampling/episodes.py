"""Listing the episodes, and the transitions of each."""

from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import kernel
from replaybank.sampling.chain import ENDS, FIRST, NONE, UNFINISHED, Chain, successor


class Spans(NamedTuple):
    """Every episode that is held in whole or in part, in the order of their first transitions."""

    firsts: np.ndarray
    lasts: np.ndarray
    lengths: np.ndarray
    began: np.ndarray  # its first transition is held
    ended: np.ndarray


@kernel
def _measure(
    marks: np.ndarray,
    links: np.ndarray,
    n_envs: int,
    oldest: int,
    count: int,
    seen: np.ndarray,
    found: np.ndarray,
) -> int:
    spans = 0
    for first in range(oldest, count):
        if seen[first - oldest]:
            continue
        number, last, length = first, first, 0
        while number != NONE and not seen[number - oldest]:
            last, length, slot = number, length + 1, number % len(marks)
            seen[number - oldest] = True
            number = NONE if marks[slot] & ENDS else successor(number, slot, links, n_envs, count)
        if spans < len(found):
            found[spans, 0], found[spans, 1], found[spans, 2] = first, last, length
        spans += 1
    return spans


@kernel
def _walk(
    firsts: np.ndarray,
    lengths: np.ndarray,
    links: np.ndarray,
    capacity: int,
    n_envs: int,
    count: int,
    out: np.ndarray,
) -> None:
    at = 0
    for span in range(len(firsts)):
        number = firsts[span]
        for _ in range(lengths[span]):
            out[at], at = number, at + 1
            number = successor(number, number % capacity, links, n_envs, count)


def spans(chain: Chain) -> Spans:
    marks, capacity = chain.marks, len(chain.marks)
    found = np.empty((np.count_nonzero(marks[: chain.count] & ENDS) + chain.n_envs, 3), np.int64)
    number = _measure(*chain, np.zeros(chain.count - chain.oldest, bool), found)
    if number > len(found):
        raise ValueError("The saved buffer is damaged: its transitions do not join into episodes.")
    firsts, lasts, lengths = found[:number].T.copy()
    endings = marks[lasts % capacity]
    ended = (endings & ENDS != 0) & (endings & UNFINISHED == 0)
    return Spans(firsts, lasts, lengths, marks[firsts % capacity] & FIRST != 0, ended)


def transitions(chain: Chain, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """In one array, the numbers of the `lengths[i]` transitions that start at each `firsts[i]`."""
    numbers = np.empty(lengths.sum(), np.int64)
    _walk(firsts, lengths, chain.links, len(chain.marks), chain.n_envs, chain.count, numbers)
    return numbers
