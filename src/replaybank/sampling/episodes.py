"""Listing the episodes, and the transitions of each."""

from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import kernel
from replaybank.sampling.chain import ENDS, FIRST, NONE, Chain, successor


class Spans(NamedTuple):
    """Every episode of which something is held, in the order of their first transitions."""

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
def _walk(first: int, links: np.ndarray, capacity: int, n_envs: int, count: int, numbers: np.ndarray) -> None:
    for step in range(len(numbers)):
        numbers[step] = first
        first = successor(first, first % capacity, links, n_envs, count)


def spans(chain: Chain) -> Spans:
    found = np.empty((np.count_nonzero(chain.marks[: chain.count] & ENDS) + chain.n_envs, 3), np.int64)
    number = _measure(*chain, np.zeros(chain.count - chain.oldest, bool), found)
    if number > len(found):
        raise ValueError("The saved buffer is damaged: its transitions do not join into episodes.")
    firsts, lasts, lengths = found[:number].T
    marks, capacity = chain.marks, len(chain.marks)
    return Spans(
        firsts, lasts, lengths, marks[firsts % capacity] & FIRST != 0, marks[lasts % capacity] & ENDS != 0
    )


def transitions(chain: Chain, first: int, length: int) -> np.ndarray:
    """The numbers of one environment's transitions from `first` on."""
    numbers = np.empty(length, np.int64)
    _walk(first, chain.links, len(chain.marks), chain.n_envs, chain.count, numbers)
    return numbers
