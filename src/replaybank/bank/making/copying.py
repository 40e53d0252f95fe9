"""Filling a new ring from others."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaybank.bank.ring import Ring
from replaybank.bank.writing.target import Recorded, Steps
from replaybank.sampling import episodes
from replaybank.sampling.chain import CUT, ENDS, UNFINISHED, is_dead_end
from replaybank.schema import action_scales
from replaybank.storage.frames import FrameStore
from replaybank.storage.segments import Coded

_MOST_ENCODED = 256  # transitions at once
_MOST_MOVED = 1 << 16
_MOVED_BYTES = 8 << 20  # the plain bytes of those
_DECODED_BYTES = 2 << 20  # so that they are still in the cache when they are encoded again


class Route(NamedTuple):
    """For each transition to copy, in order: its number in the source, and its new stream and flags."""

    numbers: np.ndarray
    streams: np.ndarray
    flags: np.ndarray

    def last(self, most: int) -> "Route":
        start = max(len(self.numbers) - most, 0)
        return Route(*(each[start:] for each in self))


def _flags(ring: Ring, numbers: np.ndarray) -> np.ndarray:
    return ring.index.flags[numbers % ring.schema.capacity]


def _close(flags: np.ndarray, lasts: np.ndarray) -> None:
    """End the episodes that were still in progress at these transitions."""
    flags[lasts[flags[lasts] & ENDS == 0]] |= CUT | UNFINISHED


def as_played(ring: Ring, most: int) -> Route:
    """The newest transitions, each in its own stream. Episodes in progress stay in progress."""
    with ring.lock:
        oldest = max(ring.oldest, ring.count - most)
        numbers = np.arange(oldest, ring.count)
        return Route(numbers, ring.index.streams(oldest, ring.count), _flags(ring, numbers))


def newest_spans(ring: Ring, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The first transition and the length of every episode, or part of one, among the newest transitions."""
    with ring.lock:
        spans = episodes.spans(ring, ring.count - most)
        return spans.firsts, spans.lengths


def end_to_end(ring: Ring, firsts: np.ndarray, lengths: np.ndarray) -> Route:
    """These episodes, one after another in the first environment."""
    with ring.lock:
        _refuse_gone(ring, firsts)
        numbers = episodes.transitions(ring, firsts, lengths)
        flags = _flags(ring, numbers)
    _close(flags, lengths.cumsum() - 1)
    return Route(numbers, np.zeros(len(numbers), np.uint16), flags)


def count_dead_ends(ring: Ring) -> int:
    with ring.lock:
        if not ring.index.lacks_finals:
            return 0
        return int(np.count_nonzero(ring.index.dead_ends(np.arange(ring.oldest, ring.count))))


def only(route: Route, kept: np.ndarray) -> Route:
    """Part of a route from `end_to_end`. An episode is cut off before each transition that is left out."""
    flags = route.flags.copy()
    _close(flags, np.flatnonzero(kept[:-1] & ~kept[1:]))
    return Route(route.numbers[kept], route.streams[kept], flags[kept])


def _without_dead_ends(ring: Ring, most: int) -> tuple[Route, np.ndarray]:
    """The newest transitions that have a next observation, end to end; and the length of each episode."""
    numbers = np.arange(ring.oldest, ring.count)
    usable = numbers[~ring.index.dead_ends(numbers)]
    firsts, lengths = newest_spans(ring, ring.count - usable.item(-most) if most else 0)
    route = end_to_end(ring, firsts, lengths)
    is_dead = is_dead_end(route.flags)
    route.flags[:-1][is_dead[1:] & (route.flags[:-1] & ENDS == 0)] |= CUT  # These episodes stay whole.
    return only(route, ~is_dead), lengths - is_dead[lengths.cumsum() - 1]


def in_rows(ring: Ring, rows: int, n_envs: int) -> Route:
    """The newest `rows * n_envs` transitions, with all the environments stepping together.

    Each episode goes to the environment that has the fewest steps so far. One that does not fit is continued
    in another, so fewer than `n_envs` episodes are split. Dead ends are left out.
    """
    with ring.lock:
        if count_dead_ends(ring):
            route, lengths = _without_dead_ends(ring, rows * n_envs)
        elif n_envs == ring.schema.n_envs and not len(ring.index.links) and ring.count % n_envs == 0:
            return as_played(ring, rows * n_envs)
        else:
            firsts, lengths = newest_spans(ring, rows * n_envs)
            route = end_to_end(ring, firsts, lengths)
    order = np.empty((rows, n_envs), np.int64)
    filled = [(0, env) for env in range(n_envs)]
    at = 0
    for left in lengths.tolist():
        while left:
            row, env = filled[0]
            size = min(left, rows - row)
            order[row : row + size, env] = np.arange(at, at + size)
            heapq.heapreplace(filled, (row + size, env))
            at = at + size
            left = left - size
    _close(route.flags, order[-1:].ravel())
    flat = order.ravel()
    return Route(route.numbers[flat], np.tile(np.arange(n_envs, dtype=np.uint16), rows), route.flags[flat])


def _refuse_gone(ring: Ring, numbers: np.ndarray) -> None:
    if len(numbers) and numbers.min() < ring.oldest:
        raise RuntimeError(
            "New transitions pushed others out of the bank while it was being copied. Pause `add`."
        )


def _rows(source: Ring, route: Route, at: slice, target: Ring, sides: list[Any]) -> Steps:
    """Hold the source's lock."""
    numbers, streams, flags = (array[at] for array in route)
    is_same_scale = source.action_scale == target.action_scale
    columns = source.columns if is_same_scale else source.given_columns()
    fields = source.field_columns
    columns = columns[: source.action_columns.stop] + [
        c for name in target.fields for c in columns[fields[name]]
    ]
    columns += [source.discounts] * target.schema.has_discounts
    values = [column.take(numbers, numbers % source.schema.capacity) for column in columns]
    priorities = None
    if source.priorities is not None and target.priorities is not None:
        priorities = source.priorities.given(numbers)
    final_rewards = source.index.final_rewards_of(numbers)
    recorded = Recorded(
        is_copy=True,
        metas=source.metas.of(numbers),
        final_rewards=final_rewards if final_rewards.any() else None,
    )
    return Steps(streams.astype(np.int64), sides, values, flags, priorities=priorities, recorded=recorded)


def transfer(source: Ring, route: Route, target: Ring) -> None:
    """Add the route's transitions to `target`. Frames stay compressed wherever they can."""
    skipped = max(len(route.numbers) - target.schema.held, 0)
    with source.writing, source.lock:
        _refuse_gone(source, route.numbers)
        frozen = [
            store.frozen(source.count) if isinstance(store, FrameStore) else None for store in source.stores
        ]
    pairs = zip(source.stores, target.stores, strict=True)
    plain = sum(
        2 * ours.geometry.obs_bytes
        for ours, theirs in pairs
        if not (type(ours) is type(theirs) is FrameStore)
    )
    row_bytes = (
        plain + source.reward_bytes + sum(tree.nbytes for tree in (source.action, *source.fields.values()))
    )
    size = min(max(_MOVED_BYTES // row_bytes, 1), _MOST_MOVED)
    for start in range(skipped, len(route.numbers), size):
        at = slice(start, start + size)
        with source.lock:
            _refuse_gone(source, route.numbers[at])
            sides = [
                Coded(segments, route.numbers[start:], is_copy=True)
                if segments
                else store.fetch(2 * route.numbers[at, None] + np.arange(2))(1)
                for store, segments in zip(source.stores, frozen, strict=True)
            ]
            rows = _rows(source, route, at, target, sides)
        assert rows.recorded is not None
        target.add(rows._replace(recorded=rows.recorded._replace(skipped=skipped * (start == skipped))))


def encode_again(source: Ring, route: Route, target: Ring, convert: Callable[[Steps], Steps]) -> None:
    """Add the route's transitions to `target`'s environments, each decoded and passed through `convert`."""
    size = min(
        max(_DECODED_BYTES // (2 * source.observation.nbytes), 1), _MOST_ENCODED, target.schema.capacity
    )
    size = target.schema.n_envs if target.one_array else size
    for start in range(0, len(route.numbers), size):
        at = slice(start, start + size)
        with source.lock:
            _refuse_gone(source, route.numbers[at])
            rows = _rows(
                source, route, at, target, source.fetch(2 * route.numbers[at, None] + np.arange(2), True)
            )
        assert rows.recorded is not None
        sides = [decode(1) for decode in rows.sides]
        recorded = rows.recorded._replace(by_environment=True)
        target.add(convert(rows._replace(sides=sides, recorded=recorded)))


def _layout(ring: Ring, name: str) -> dict[str, list[Any]]:
    """What Gymnasium's comparison of spaces may overlook: the order of keys, and dtypes."""
    trees = {"observation_space": {"": ring.observation}, "action_space": {"": ring.action}}.get(
        name, ring.fields
    )
    return {key: [(leaf.path, leaf.dtype) for leaf in tree.leaves] for key, tree in trees.items()}


def refuse_differences(rings: Sequence[Ring], verb: str) -> None:
    """Banks that are used together must hold the same kind of transition."""
    if not rings:
        raise ValueError(f"There are no banks to {verb}. Pass a list of at least one.")
    first = rings[0].schema
    for number, ring in enumerate(rings):
        for name in ("observation_space", "action_space", "fields"):
            ours = getattr(first, name)
            theirs = getattr(ring.schema, name)
            if ours != theirs or _layout(rings[0], name) != _layout(ring, name):
                raise ValueError(
                    f"Cannot {verb} these banks: the {name} of the first is {ours}, but that of number "
                    f"{number} is {theirs}. They must agree, in the order of their keys too."
                )
        if first.reward_shape != ring.schema.reward_shape:
            raise ValueError(
                f"Cannot {verb} these banks: a reward of the first has the shape {first.reward_shape}, but "
                f"one of number {number} has {ring.schema.reward_shape}. Their reward_space must agree."
            )
        if len({action_scales.as_given(each.action_scale) for each in (rings[0], ring)}) > 1:
            raise ValueError(
                f"Cannot {verb} these banks: one is from an SB3 buffer that was filled by hand, so the scale "
                f"of its actions is not known. {action_scales.HOW_TO_SAY}"
            )
