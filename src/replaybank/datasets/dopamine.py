"""Dopamine's checkpoints, such as the DQN Replay data set: a ring of single frames, in a gzip for each array.

Row numbers here count all that was ever added, as `add_count` does, so checkpoints of one run join up.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from replaybank.bank.making import flat
from replaybank.datasets import npy
from replaybank.datasets.arrays import check_size, length
from replaybank.datasets.request import Request, as_fields

_STORE = re.compile(r"\$store\$_(.+)_ckpt\.([0-9]+)\.gz")
_REQUIRED = "observation", "action", "reward", "terminal"
_STACK = 4
_BLANKS = _STACK - 1  # before each episode


def fits(path: Path) -> bool:
    return any(_STORE.fullmatch(each.name) for each in (path.iterdir() if path.is_dir() else [path]))


def _checkpoints(path: Path) -> dict[int, dict[str, Path]]:
    """The file of each array, by the checkpoint's number. One file stands for its own checkpoint."""
    found: dict[int, dict[str, Path]] = {}
    for file in sorted((path if path.is_dir() else path.parent).iterdir()):
        if (match := _STORE.fullmatch(file.name)) and (
            path.is_dir() or path.name.endswith(f".{match[2]}.gz")
        ):
            found.setdefault(int(match[2]), {})[match[1]] = file
    for number, files in found.items():
        count = next(iter(files.values())).with_name(f"add_count_ckpt.{number}.gz")
        missing = [f"$store$_{name}_ckpt.{number}.gz" for name in _REQUIRED if name not in files]
        if missing := missing + [count.name] * (not count.is_file()):
            raise ValueError(f"Checkpoint {number} lacks {missing}. Put them beside its other files.")
        files["add_count"] = count
    return dict(sorted(found.items()))


def _add_count(file: Path) -> int:
    with npy.gzipped(file) as array:
        if array.shape or array.dtype.kind not in "iu" or array.source[()] < 0:
            raise ValueError(f"{file.name} must hold one whole number, the count of the rows added.")
        return int(array.source[()])


def _stacks(frames: np.ndarray) -> np.ndarray:
    """Each frame from the fourth on, with the three before it, on a last axis. It is a view."""
    check_size("observation", (len(frames) - _BLANKS, *frames.shape[1:], _STACK), frames.dtype)
    return sliding_window_view(frames, _STACK, 0)


def _padded_starts(rows: dict[str, np.ndarray]) -> list[int]:
    """Where blank rows follow a row that is not terminal, as they do after a time limit."""
    frames = rows["observation"]
    is_blank = np.ones(len(frames), bool)
    for name in _REQUIRED:
        is_blank &= ~rows[name].reshape(len(frames), -1).any(axis=1)
    after = np.flatnonzero(is_blank[:-3] & is_blank[1:-2] & is_blank[2:-1] & ~is_blank[3:])
    return after[after > 0].tolist()


def _episodes(pieces: list[dict[str, Any]], is_whole: bool, has_timeouts: bool) -> Iterator[dict[str, Any]]:
    """From rows with no terminal before their last. The first three only fill the first stack."""
    rows = (
        {key: np.concatenate([each[key] for each in pieces]) for key in pieces[0]}
        if pieces[1:]
        else pieces[0]
    )
    if is_whole and rows["observation"][:_BLANKS].any():
        raise ValueError(
            f"An episode does not begin with {_BLANKS} blank frames. Only stacks of {_STACK} are read."
        )
    starts = _padded_starts(rows) if has_timeouts else []
    for start, stop in pairwise([0, *starts, len(rows["terminal"])]):
        if stop - start > _BLANKS:
            steps = flat.rows_of(rows, start + _BLANKS, stop)
            del steps["observation"]
            yield {
                "obs": _stacks(rows["observation"][start:stop]),
                "action": steps.pop("action"),
                "reward": flat.column("reward", steps.pop("reward")),
                "terminated": steps.pop("terminal")[-1],
                "has_final_obs": False,
                **as_fields(steps),
            }


def _spans(files: dict[str, Path], count: int, seen: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """A checkpoint's rows from number `seen` on, cut after each terminal and at the ring's end."""
    with ExitStack() as stack:
        arrays = {name: stack.enter_context(npy.gzipped(file)) for name, file in files.items()}
        capacity = length(arrays["observation"], files["observation"].name)
        flat.check_rows(flat.cursors("", arrays), capacity, "as the observations have")
        terminals = arrays.pop("terminal")
        # Rows that were never written hold anything.
        is_terminal = flat.flags(terminals.name, terminals[:count], min(count, capacity))
        number = max(count - capacity, seen)
        if number > seen and number % capacity == capacity - 1:
            # DQN Replay's oldest row is its file's last. Dopamine never samples the stack that it begins, and
            # reaching it would decompress the file twice.
            number += 1
        while number < count and capacity:
            first = number % capacity
            last = min(first + count - number, capacity)
            ends = np.flatnonzero(is_terminal[first : last - 1]) + first + 1
            for start, stop in pairwise([first, *ends.tolist(), last]):
                rows = {name: array[start:stop] for name, array in arrays.items()}
                yield number, rows | {"terminal": is_terminal[start:stop]}
                number += stop - start


def episodes(path: Path, request: Request) -> Iterator[dict[str, Any]]:
    request.picked(None)
    checkpoints = _checkpoints(path)
    # Later releases list the time limits in a pickle. It is not opened: the blank rows show them too.
    has_timeouts = any((path if path.is_dir() else path.parent).glob("episode_end_indices_ckpt.*.gz"))
    pieces: list[dict[str, Any]] = []
    is_whole = True  # the pieces begin where an episode does
    seen = 0
    for files in checkpoints.values():
        count = _add_count(files.pop("add_count"))
        for number, rows in _spans(files, count, seen if seen <= count else 0):
            if number != seen:
                if pieces:
                    yield from _episodes(pieces, is_whole, has_timeouts)
                pieces = []
                is_whole = number == 0
            pieces.append(rows)
            seen = number + len(rows["terminal"])
            if rows["terminal"][-1]:
                yield from _episodes(pieces, is_whole, has_timeouts)
                pieces = []
                is_whole = True
    if pieces:
        yield from _episodes(pieces, is_whole, has_timeouts)
