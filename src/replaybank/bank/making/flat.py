"""Cutting flat arrays, with a row for each step, into episodes. Each array is read once, in slices."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from replaybank.schema import values
from replaybank.schema.schema import RESERVED_NAMES
from replaybank.schema.tree import leaves, mapped

_READ_BYTES = 1 << 20  # Smaller reads cost mostly their library's overhead.
_COMPARE_BYTES = 16 << 20


class Cursor:
    """Reads an array's rows in order. It reads whole chunks, so that none is decompressed twice."""

    def __init__(self, name: str, array: Any) -> None:
        self._array = array if hasattr(array, "shape") else values.numeric(name, array)
        self.name = getattr(array, "name", None) or name
        if not len(self._array.shape):
            raise ValueError(f"{self.name} is a single value, but needs a row for each step.")
        self.rows = int(self._array.shape[0])
        self.row_bytes = max(prod(self._array.shape[1:]) * getattr(self._array.dtype, "itemsize", 8), 1)
        chunk = (getattr(array, "chunks", None) or (1,))[0]
        self._block = chunk * max(_READ_BYTES // (chunk * self.row_bytes), 1)
        self._read = 0
        self._left: Any = ()

    def take(self, count: int) -> np.ndarray:
        left = self._left
        if count <= len(left):
            self._left = left[count:]
            return left[:count]
        missing = count - len(left)
        stop = min(self._read + -(-missing // self._block) * self._block, self.rows)
        block = values.numeric(self.name, self._array[self._read : stop])
        self._read = stop
        self._left = block[missing:]
        return np.concatenate([left, block[:missing]]) if len(left) else block[:missing]


def cursors(name: str, arrays: Any) -> Any:
    """A `Cursor` for each array, nested as they are."""
    if isinstance(arrays, Mapping):
        return {key: cursors(f"{name}[{key!r}]", part) for key, part in arrays.items()}
    if isinstance(arrays, tuple):
        return tuple(cursors(f"{name}[{index}]", part) for index, part in enumerate(arrays))
    return Cursor(name, arrays)


def take(nested: Any, count: int) -> Any:
    return mapped(lambda cursor: cursor.take(count), nested)


def rows_of(nested: Any, start: int | None, stop: int | None) -> Any:
    return mapped(itemgetter(slice(start, stop)), nested)


def check_rows(nested: Any, rows: int, reason: str) -> None:
    for cursor in leaves(nested):
        if cursor.rows != rows:
            raise ValueError(f"{cursor.name} has {cursor.rows:,} rows, but needs {rows:,}, {reason}.")


def column(name: str, array: Any, rows: int | None = None) -> np.ndarray:
    """All of an array that has one number in each row, perhaps with trailing axes of length 1."""
    cursor = Cursor(name, array)
    if rows is not None:
        check_rows(cursor, rows, "one for each step")
    found = cursor.take(cursor.rows) if cursor.rows else np.zeros(0, np.int64)
    if found.size != len(found):
        raise ValueError(f"{cursor.name} has shape {found.shape}, but needs one number in each row.")
    return found.reshape(-1)


def _rewards(name: str, array: Any, rows: int, shape: tuple[int, ...] | None) -> np.ndarray:
    """Rewards or discounts. A row of one entry is a plain number, unless the bank's `shape` is that row's."""
    cursor = Cursor(name, array)
    check_rows(cursor, rows, "one for each step")
    found = cursor.take(rows)
    return found.reshape(-1) if found.size == rows and found.shape[1:] != shape else found


def flags(name: str, array: Any, rows: int) -> np.ndarray:
    """A `column` of zeros and ones, of any dtype, as bools. None means that none is set."""
    if array is None:
        return np.zeros(rows, bool)
    found = column(name, array, rows)
    are_set = found.astype(bool)
    if (wrong := np.flatnonzero(found != are_set)).size:
        name = getattr(array, "name", None) or name
        raise ValueError(f"{name} must hold only 0 and 1, but row {wrong[0]:,} has {found[wrong[0]]}.")
    return are_set


def _marked_ends(episode_ends: Any, rows: int) -> np.ndarray:
    is_last = np.zeros(rows, bool)
    is_last[-1] = True
    if episode_ends is not None:
        ends = column("episode_ends", episode_ends)
        if not (np.all(ends[1:] >= ends[:-1]) and np.all((ends >= 0) & (ends <= rows) & (ends % 1 == 0))):
            raise ValueError(
                f"episode_ends must be whole numbers that rise to at most {rows:,}, the number of rows, but "
                f"is {np.array2string(ends, threshold=8)}. Each is one past an episode's last row."
            )
        is_last[ends[ends > 0].astype(np.int64) - 1] = True
    return is_last


def _differ(first: Any, second: Any) -> np.ndarray:
    """For each row, whether any byte differs. So a NaN equals itself."""

    def compare(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        shape = len(one), prod(one.shape[1:])
        one, other = (np.ascontiguousarray(each).reshape(shape).view(np.uint8) for each in (one, other))
        return (one != other).any(axis=1)

    return np.any(leaves(mapped(compare, first, second)), axis=0)


def _like_obs(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    if obs.shape != next_obs.shape:
        raise ValueError(f"A row of next_obs has shape {next_obs.shape[1:]}, but obs's has {obs.shape[1:]}.")
    return values.cast("next_obs", next_obs, obs.dtype, "obs")


def _unbroken(obs: Any, next_obs: Any, count: int) -> Iterator[Any]:
    """The next `count` rows, as the T + 1 observations of each run in which `next_obs` is the next `obs`."""
    block = max(_COMPARE_BYTES // sum(cursor.row_bytes for cursor in leaves(obs)), 1)
    pieces: list[Any] = []

    def joined() -> Any:
        return mapped(lambda *parts: np.concatenate(parts), *pieces)

    for done in range(0, count, block):
        size = min(block, count - done)
        before = take(obs, size)
        after = mapped(_like_obs, before, take(next_obs, size))
        is_first = np.empty(size, bool)
        is_first[0] = not pieces or _differ(rows_of(before, 0, 1), rows_of(pieces[-1], -1, None))[0]
        is_first[1:] = _differ(rows_of(before, 1, None), rows_of(after, 0, -1))
        for start, stop in pairwise([0, *(np.flatnonzero(is_first[1:]) + 1).tolist(), size]):
            if is_first[start]:
                if pieces:
                    yield joined()
                pieces = [rows_of(before, start, start + 1)]
            pieces.append(rows_of(after, start, stop))
    yield joined()


def episodes(
    obs: Any,
    action: Any,
    reward: Any = None,
    *,
    next_obs: Any = None,
    terminated: Any = None,
    truncated: Any = None,
    episode_ends: Any = None,
    fields: Mapping[str, Any] | None = None,
    discount: Any = None,
    reward_space: Any = None,
) -> Iterator[dict[str, Any]]:
    """The arguments of `add_episode` for each episode, by the rules of `Bank.from_arrays`."""
    if reserved := [name for name in fields or {} if name in RESERVED_NAMES]:
        raise ValueError(f"A field cannot be called {reserved[0]!r}, which is a keyword of add. Rename it.")
    obs = cursors("obs", obs)
    others = {"action": cursors("action", action), **cursors("fields", fields or {})}
    if not leaves(obs) or not (rows := leaves(obs)[0].rows):
        raise ValueError("There are no observations, so there is nothing to store.")
    reason = f"as {leaves(obs)[0].name} has"
    check_rows((obs, others), rows, reason)
    if next_obs is not None:
        next_obs = cursors("next_obs", next_obs)
        check_rows(next_obs, rows, reason)
        if mapped(lambda _: None, obs) != mapped(lambda _: None, next_obs):
            raise ValueError("next_obs must have the same keys as obs.")
    shape = getattr(reward_space, "shape", None)
    reward = np.zeros((rows, *(shape or ())), np.float32) if reward is None else reward
    given = {"reward": reward} if discount is None else {"reward": reward, "discount": discount}
    per_step = {name: _rewards(name, array, rows, shape) for name, array in given.items()}
    terminated = flags("terminated", terminated, rows)
    truncated = flags("truncated", truncated, rows)
    ends = np.flatnonzero(terminated | truncated | _marked_ends(episode_ends, rows)) + 1

    has_final_obs = next_obs is not None
    start = 0
    for end in ends.tolist():
        runs = _unbroken(obs, next_obs, end - start) if has_final_obs else [take(obs, end - start)]
        for run in runs:
            stop = start + len(leaves(run)[0]) - has_final_obs
            yield {
                "obs": run,
                **rows_of(per_step, start, stop),
                "terminated": terminated[stop - 1],
                "truncated": truncated[stop - 1],
                "has_final_obs": has_final_obs,
                **take(others, stop - start),
            }
            start = stop
