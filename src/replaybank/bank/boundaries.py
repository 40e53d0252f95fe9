"""The one record of where episodes begin and end. `sampling.chain` describes its arrays."""

import numpy as np

from replaybank import _saved
from replaybank.codec.machine import kernel
from replaybank.sampling.chain import BROKEN, CUT, DONE, ENDS, FIRST, NONE, TERMINATED, TRUNCATED, UNFINISHED
from replaybank.storage import circular
from replaybank.storage.columns import Column

NOBODY = np.zeros(0, np.int64)
_NARROW = np.iinfo(np.uint16).max


@kernel
def _append(
    first: int,
    envs: np.ndarray,
    flags: np.ndarray,
    follows: np.ndarray,
    infer: bool,
    marks: np.ndarray,
    links: np.ndarray,
    newest: np.ndarray,
) -> int:
    """Gives the number of episodes that it found to be broken off."""
    broken = 0
    if newest[envs[-1]] >= first:  # this is a repeat, after an interrupt
        return broken
    for i in range(len(envs)):
        number, before, mark = first + i, newest[envs[i]], flags[i]
        begins = before < max(number - len(marks), 0)  # with no transition before it, or none still held
        if not begins:
            slot = before % len(marks)
            if infer and not (follows[i] or marks[slot] & ENDS):
                marks[slot] |= BROKEN
                broken += 1
            begins = marks[slot] & ENDS != 0
            if len(links):
                links[slot] = number - before
        marks[number % len(marks)] = mark | FIRST if infer and begins else mark
        if len(links):
            links[number % len(marks)] = 0
        newest[envs[i]] = number
    return broken


@kernel
def _copy_flags(
    dones: np.ndarray, timeouts: np.ndarray, marks: np.ndarray, n_envs: int, start: int, count: int
) -> bool:
    """Make the marks of the transitions from `start` on agree with the flags. True if any changed."""
    slot, changed = start % len(marks), False
    for number in range(start, count):
        flag = TRUNCATED if timeouts[slot] else TERMINATED if dones[slot] else 0
        if flag != marks[slot] & DONE:
            marks[slot], changed = marks[slot] & ~DONE | flag, True
            if number + n_envs < count:
                after = (slot + n_envs) % len(marks)
                marks[after] = marks[after] & ~FIRST | (FIRST if marks[slot] & ENDS else 0)
        slot = slot + 1 if slot + 1 < len(marks) else 0
    return changed


@kernel
def _any_follows(envs: np.ndarray, follows: np.ndarray, newest: np.ndarray) -> bool:
    found = False
    for i in range(len(envs)):
        found |= follows[i] and newest[envs[i]] != NONE
    return found


@kernel
def _find_envs(links: np.ndarray, oldest: int, envs: np.ndarray) -> None:
    """Fill in `envs`, which comes with each environment's newest transition set."""
    for at in range(len(envs) - 1, -1, -1):
        step = np.int64(links[(oldest + at) % len(links)])
        if 0 < step < len(envs) - at:
            envs[at] = envs[at + step]


class Boundaries:
    def __init__(self, capacity: int, n_envs: int) -> None:
        self.everyone, self._capacity = np.arange(n_envs), capacity
        self.has_warned = False
        self.edits = 0  # counts the changes other than `append`
        self.flags: list[Column] = []  # SB3's `dones` and `timeouts`, once a program can write to them
        self.clear()

    def clear(self) -> None:
        self.marks = np.zeros(self._capacity, np.uint8)
        self.links: np.ndarray = np.zeros(0, np.uint16)
        self.newest = np.full(len(self.everyone), NONE, np.int64)  # each environment's last transition
        self.resetting = NOBODY  # the environments whose next step is expected to be only a reset
        self.chained = False  # whether any `obs` has ever equalled the `next_obs` before it
        self.games = NOBODY  # for ale-py, the frame at which each environment's game began
        self.broken = 0  # the episodes that `append` has found to be broken off

    def prepare(self, first: int, envs: np.ndarray) -> None:
        """Allocate the links that these transitions will need, without changing any episode."""
        n_envs, capacity = len(self.newest), len(self.marks)
        if not len(self.links):
            if envs is self.everyone and first % n_envs == 0:
                return
            if np.array_equal(envs, np.arange(first, first + len(envs)) % n_envs):
                return
            links = np.zeros(capacity, np.uint16 if n_envs <= _NARROW else np.uint32)
            links[:first] = n_envs
            links[self.newest[self.newest != NONE] % capacity] = 0
            self.links = links
        if self.links.itemsize == 2 and capacity > _NARROW:
            before = self.newest[envs]
            if first + len(envs) - before[before != NONE].min(initial=first) > _NARROW:
                self.links = self.links.astype(np.uint32)

    def append(
        self, first: int, envs: np.ndarray, flags: np.ndarray, follows: np.ndarray, infer: bool
    ) -> None:
        """With `infer`, work out FIRST and BROKEN. Otherwise `flags` are complete. A repeat does nothing."""
        if not self.chained:
            self.chained = _any_follows(envs, follows, self.newest)
        self.broken += _append(first, envs, flags, follows, infer, self.marks, self.links, self.newest)

    def read_flags(self, count: int, newest_only: bool = False) -> None:
        """Take in whatever a program has written to `flags`."""
        if self.flags:
            (dones, timeouts), n_envs = self.flags, len(self.everyone)
            start = max(count - (n_envs if newest_only else self._capacity), 0)
            self.edits += _copy_flags(dones.array, timeouts.array, self.marks, n_envs, start, count)

    def cut(self, oldest: int) -> None:
        """End every episode that is still in progress."""
        slots = self.newest[self.newest >= oldest] % len(self.marks)
        self.overwrite(slots, np.where(self.marks[slots] & ENDS, 0, CUT) | self.marks[slots])

    def overwrite(self, slots: np.ndarray | slice, marks: np.ndarray) -> None:
        self.edits += 1
        self.marks[slots] = marks

    def envs(self, oldest: int, count: int) -> np.ndarray:
        """The environment of every transition held."""
        if not len(self.links):
            return (np.arange(oldest, count) % len(self.newest)).astype(np.uint16)
        envs, held = np.zeros(count - oldest, np.uint16), self.newest >= oldest
        envs[self.newest[held] - oldest] = self.everyone[held]
        _find_envs(self.links, oldest, envs)
        return envs

    @property
    def nbytes(self) -> int:
        return self.marks.nbytes + self.links.nbytes + self.newest.nbytes

    def slot_arrays(self) -> list[circular.SlotArray]:
        return [
            circular.SlotArray(each, self.newest, self.edits)
            for each in (self.marks, self.links)
            if len(each)
        ]

    def state(self, count: int) -> _saved.State:
        return {
            "marks": self.marks[:count],
            "links": self.links[:count] if len(self.links) else None,
            "newest": self.newest,
            "resetting": self.resetting,
            "chained": self.chained,
            "games": self.games,
        }

    def restore(self, state: _saved.State, count: int) -> None:
        n_envs, capacity = len(self.newest), len(self.marks)
        self.marks = circular.restored(state, "marks", self.marks, count)
        self.newest = _saved.array(state, "newest", np.int64, n_envs)
        self.resetting = _saved.array(state, "resetting", np.int64, None)
        self.chained = _saved.field(state, "chained", bool)
        if "games" in state:
            self.games = _saved.array(state, "games", np.int64, None)
            _saved.expect(len(self.games) in (0, n_envs), "its record of games is not valid")
        started = self.newest[self.newest != NONE]
        valid = (
            self.marks[:count].max(initial=0) <= FIRST | ENDS | UNFINISHED
            and self.newest.min() >= NONE
            and self.newest.max() == count - 1
            and len(np.unique(started)) == len(started)
            and np.isin(self.resetting, self.everyone[self.newest != NONE]).all()
        )
        if state.get("links") is None:
            valid = (
                valid
                and (self.newest == np.maximum(count - 1 - (count - 1 - self.everyone) % n_envs, NONE)).all()
            )
        else:
            dtype = np.uint16 if _saved.field(state, "links", np.ndarray).itemsize == 2 else np.uint32
            self.links = circular.restored(state, "links", np.zeros(capacity, dtype), count)
        _saved.expect(valid, "its record of episodes is not valid")
