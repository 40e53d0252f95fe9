"""Finding the steps at given offsets along a transition's episode: windows, its start, and its future."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import inline, kernel
from replaybank.sampling.chain import ENDS, NONE, TERMINATED, Chain, predecessor, successor

MAX_OFFSET = 1 << 16
_OFFSET, _BEFORE, _WIDTH, _COLUMN = range(4)  # the columns of `Plan.table`


class Plan(NamedTuple):
    """Some lists of offsets, of which the first is for observations."""

    table: (
        np.ndarray
    )  # a row for each offset, lowest first: it, the offsets in earlier lists, its list's, its place
    bounds: list[int]  # where each list begins among them all, and where the last ends
    rising: np.ndarray  # the places in the first list, by offset


@lru_cache(maxsize=64)
def plan(lists: Sequence[Sequence[int]]) -> Plan:
    bounds = np.cumsum([0, *map(len, lists)]).tolist()
    rows = [
        (offset, before, len(each), place)
        for each, before in zip(lists, bounds, strict=False)
        for place, offset in enumerate(each)
    ]
    return Plan(np.array(sorted(rows), np.int64).reshape(-1, 4), bounds, np.argsort(lists[0], kind="stable"))


@inline
def _following(number: int, marks: np.ndarray, links: np.ndarray, n_envs: int, count: int) -> int:
    slot = number % len(marks)
    return NONE if marks[slot] & ENDS else successor(number, slot, links, n_envs, count)


@kernel
def _spread(
    numbers: np.ndarray,
    table: np.ndarray,
    observed: int,
    pads_with_zeros: bool,
    marks: np.ndarray,
    links: np.ndarray,
    n_envs: int,
    oldest: int,
    count: int,
    back: np.ndarray,
    found: np.ndarray,
    masks: np.ndarray,
) -> None:
    negative = 0
    while negative < len(table) and table[negative, _OFFSET] < 0:
        negative += 1
    for item in range(len(numbers)):
        number, reached = numbers[item], 0
        for turn in range(len(table)):
            row = table[negative - 1 - turn if turn < negative else turn]
            if turn == negative:
                number, reached = numbers[item], 0
            while reached != row[_OFFSET]:
                if row[_OFFSET] < 0:
                    moved = predecessor(number, marks, back, n_envs, oldest)
                else:
                    moved = _following(number, marks, links, n_envs, count)
                if moved == NONE:
                    break
                number, reached = moved, reached + (1 if row[_OFFSET] > 0 else -1)
            at, beyond = (
                row[_BEFORE] * len(numbers) + item * row[_WIDTH] + row[_COLUMN],
                row[_OFFSET] - reached,
            )
            slot = found[1, at] = number % len(marks)
            if at < observed * len(numbers):
                masks[0, at] = inside = 0 <= beyond <= 1
                is_shown = inside or not pads_with_zeros
                found[0, at] = 2 * number + (beyond > 0) if is_shown else NONE
                masks[1, at] = is_shown and beyond > 0 and marks[slot] & TERMINATED != 0
            else:
                found[0, at], masks[0, at] = number, beyond == 0


class Spread(NamedTuple):
    """For each list of offsets, arrays of shape `(items, offsets)`."""

    numbers: list[np.ndarray]  # the nearest transition inside; for the first list, the observation's place
    slots: list[np.ndarray]
    masks: list[np.ndarray]
    is_terminal: np.ndarray  # for the first list


def spread(
    numbers: np.ndarray, offsets: Plan, pads_with_zeros: bool, chain: Chain, back: np.ndarray
) -> Spread:
    size, bounds = len(numbers), offsets.bounds
    found, masks = np.empty((2, size * bounds[-1]), np.int64), np.empty((2, size * bounds[-1]), bool)
    _spread(numbers, offsets.table, bounds[1], pads_with_zeros, *chain, back, found, masks)
    result = Spread([], [], [], masks[1, : size * bounds[1]].reshape(size, bounds[1]))
    for start, stop in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        shape, at = (size, stop - start), size * start
        result.numbers.append(np.ndarray(shape, np.int64, found, 8 * at))
        result.slots.append(np.ndarray(shape, np.int64, found, 8 * (at + size * bounds[-1])))
        result.masks.append(np.ndarray(shape, bool, masks, at))
    return result


@kernel
def _locate(
    numbers: np.ndarray, marks: np.ndarray, back: np.ndarray, n_envs: int, oldest: int, found: np.ndarray
) -> None:
    """`numbers` rise, so a walk that meets one of them takes over its answer."""
    for item, number in enumerate(numbers):
        distance, known = 0, item - 1
        while True:
            while known >= 0 and numbers[known] > number:
                known -= 1
            if known >= 0 and numbers[known] == number:
                number, distance = found[0, known], distance + found[1, known]
                break
            before = predecessor(number, marks, back, n_envs, oldest)
            if before == NONE:
                break
            number, distance = before, distance + 1
        found[0, item], found[1, item] = number, distance


def locate(numbers: np.ndarray, chain: Chain, back: np.ndarray) -> np.ndarray:
    """Two rows: the oldest held transition of each one's episode, and the steps from there."""
    order, found, result = (
        numbers.argsort(),
        np.empty((2, len(numbers)), np.int64),
        np.empty((2, len(numbers)), np.int64),
    )
    _locate(numbers[order], chain.marks, back, chain.n_envs, chain.oldest, found)
    result[:, order] = found
    return result


@inline
def _walk(
    number: int, steps: int, marks: np.ndarray, links: np.ndarray, n_envs: int, count: int
) -> tuple[int, int]:
    """The transition so many steps on, or the episode's last; and the steps to it."""
    slot, taken = number % len(marks), 0
    while taken < steps and not marks[slot] & ENDS:
        following = successor(number, slot, links, n_envs, count)
        if following == NONE:
            break
        slot += following - number
        number, slot, taken = following, slot if slot < len(marks) else slot % len(marks), taken + 1
    return number, taken


@kernel
def _future(
    numbers: np.ndarray, draws: np.ndarray, marks: np.ndarray, links: np.ndarray, n_envs: int, count: int
) -> None:
    for item, number in enumerate(numbers):
        numbers[item], taken = _walk(number, draws[item], marks, links, n_envs, count)
        if taken < draws[item]:
            steps = draws[item] % (taken + 1)
            numbers[item] = (
                _walk(number, steps, marks, links, n_envs, count)[0]
                if len(links)
                else number + steps * n_envs
            )


def future(numbers: np.ndarray, gamma: float, chain: Chain, rng: np.random.Generator) -> np.ndarray:
    """For each, a transition of its episode from itself on, with weights `gamma ** distance`.

    A geometric draw modulo the steps that are left has just those weights, as a huge uniform one has equal
    ones.
    """
    draws = (
        rng.integers(1 << 62, size=len(numbers)) if gamma == 1 else rng.geometric(1 - gamma, len(numbers)) - 1
    )
    _future(found := numbers.copy(), draws, chain.marks, chain.links, chain.n_envs, chain.count)
    return found
