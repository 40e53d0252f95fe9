"""The one record of where episodes begin and end. `sampling.chain` describes its arrays."""

import numpy as np

from replaybank import _saved
from replaybank.bank.streams import NOBODY, Streams
from replaybank.codec.machine import inline, kernel
from replaybank.sampling.chain import BROKEN, CUT, DONE, ENDS, FIRST, NONE, TERMINATED, TRUNCATED, UNFINISHED
from replaybank.storage import circular
from replaybank.storage.columns import Column

LONGEST_SHORT_LINK = np.iinfo(np.uint16).max


@inline
def link(
    number: int, stream: int, mark: int, follows: bool, infer: bool, marks: np.ndarray, links: np.ndarray,
    back: np.ndarray, newest: np.ndarray, running: np.ndarray,
) -> bool:  # fmt: skip
    """Join a new transition to its stream. Gives whether that found the episode before it broken off."""
    before, behind, is_broken = newest[stream], 0, False
    begins = not running[stream]  # all that is known if the transition before is gone
    if before >= max(number - len(marks), 0):
        slot = before % len(marks)
        if not (follows or marks[slot] & ENDS):
            marks[slot] |= BROKEN
            is_broken = infer
        begins = marks[slot] & ENDS != 0
        if len(links):
            links[slot] = behind = number - before
    slot = number % len(marks)
    marks[slot] = mark | FIRST if infer and begins else mark
    if len(links):
        links[slot] = 0
    if len(back):
        back[slot] = behind
    newest[stream], running[stream] = number, not mark & ENDS
    return is_broken


@kernel
def _append(
    first: int,
    streams: np.ndarray,
    flags: np.ndarray,
    follows: np.ndarray,
    infer: bool,
    cuts: np.ndarray,
    marks: np.ndarray,
    links: np.ndarray,
    back: np.ndarray,
    newest: np.ndarray,
    running: np.ndarray,
) -> int:
    """Gives the number of episodes that it found to be broken off."""
    broken = 0
    if len(streams) and newest[streams[-1]] >= first:  # this is a repeat, after an interrupt
        return broken
    for stream in cuts:
        if newest[stream] >= max(first - len(marks), 0) and not marks[newest[stream] % len(marks)] & ENDS:
            marks[newest[stream] % len(marks)] |= CUT
        running[stream] = False
    for i, stream in enumerate(streams):
        broken += link(first + i, stream, flags[i], follows[i], infer, marks, links, back, newest, running)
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
def _reach(first: int, streams: np.ndarray, newest: np.ndarray, capacity: int) -> int:
    """No link to these transitions will be longer."""
    oldest = first
    for stream in streams:
        if newest[stream] >= max(first - capacity, 0):
            oldest = min(oldest, newest[stream])
    return first + len(streams) - oldest


@kernel
def _any_follows(envs: np.ndarray, follows: np.ndarray, newest: np.ndarray) -> bool:
    found = False
    for i in range(len(envs)):
        found |= follows[i] and newest[envs[i]] != NONE
    return found


@kernel
def _find_envs(links: np.ndarray, oldest: int, envs: np.ndarray) -> None:
    """Fill in `envs`, which comes with each stream's newest transition set."""
    for at in range(len(envs) - 1, -1, -1):
        step = np.int64(links[(oldest + at) % len(links)])
        if 0 < step < len(envs) - at:
            envs[at] = envs[at + step]


class Boundaries(Streams):
    def __init__(self, capacity: int, n_envs: int) -> None:
        self._capacity = capacity
        self.edits = self.cuts = 0  # count the changes to any marks, and to those of the newest transitions
        self.flags: list[Column] = []  # SB3's `dones` and `timeouts`, once a program can write to them
        super().__init__(n_envs)

    def clear(self) -> None:
        super().clear()
        self.marks = np.zeros(self._capacity, np.uint8)
        self.links: np.ndarray = np.zeros(0, np.uint16)
        self.back_links = np.zeros(0, np.uint32)
        # By slot, where the mark has CUT: the reward of the episode's last step, if that is not stored. It is
        # empty until there is one.
        self.final_rewards = np.zeros(0, np.float32)
        self.chained = False  # whether any `obs` has ever equalled the `next_obs` before it

    def grow(self, capacity: int, count: int) -> None:
        """As `Column.grow`."""
        arrays = {
            name: circular.grown(array, capacity, count)
            for name in ("marks", "links", "back_links", "final_rewards")
            if len(array := getattr(self, name))
        }
        vars(self).update(arrays, _capacity=len(arrays["marks"]))

    def prepare(self, first: int, streams: np.ndarray) -> None:
        """Allocate the links that these transitions will need, without changing any episode."""
        n_envs, capacity = len(self.everyone), self._capacity
        if not len(self.links):
            if streams is self.everyone and first % n_envs == 0:
                return
            if np.array_equal(streams, np.arange(first, first + len(streams)) % n_envs):
                return
            links = np.zeros(capacity, np.uint16 if n_envs <= LONGEST_SHORT_LINK else np.uint32)
            links[:first] = n_envs
            links[self.newest[self.newest != NONE] % capacity] = 0
            self.links = links
        if (
            self.links.itemsize == 2
            and capacity > LONGEST_SHORT_LINK
            and _reach(first, streams, self.newest, capacity) > LONGEST_SHORT_LINK
        ):
            self.links = self.links.astype(np.uint32)

    def append(
        self,
        first: int,
        streams: np.ndarray,
        flags: np.ndarray,
        follows: np.ndarray,
        infer: bool,
        cuts: np.ndarray,
    ) -> None:
        """End the episodes of the streams in `cuts`, and then add transitions. A repeat does nothing.

        With `infer`, work out FIRST. Otherwise `flags` have it.
        """
        if not self.chained:
            self.chained = _any_follows(streams, follows, self.newest)
        self.cuts += len(cuts)
        self.broken += _append(
            first,
            streams,
            flags,
            follows,
            infer,
            cuts,
            self.marks,
            self.links,
            self.back_links,
            self.newest,
            self.running,
        )

    def cut(self, count: int, streams: np.ndarray) -> None:
        """End the episodes that are in progress in these streams."""
        self.reward_cuts(count, streams, None)
        self.append(count, NOBODY, np.zeros(0, np.uint8), np.zeros(0, bool), False, streams)

    def _keeps_final_rewards(self, rewards: np.ndarray | None) -> bool:
        if rewards is not None and not len(self.final_rewards):
            self.final_rewards = np.zeros(self._capacity, np.float32)
        return len(self.final_rewards) > 0

    def reward_cuts(self, count: int, streams: np.ndarray, rewards: np.ndarray | None) -> None:
        """Before these streams are cut, note their episodes' final rewards. None stands for zeros."""
        if self._keeps_final_rewards(rewards):
            lasts = self.newest[streams]
            slots = lasts % self._capacity
            is_running = (lasts >= max(count - self._capacity, 0)) & (self.marks[slots] & ENDS == 0)
            self.final_rewards[slots[is_running]] = 0 if rewards is None else rewards[is_running]

    def reward_rows(self, first: int, size: int, rewards: np.ndarray | None) -> None:
        """The same for new transitions, some of which may come with CUT."""
        if self._keeps_final_rewards(rewards):
            circular.write(self.final_rewards, first, np.zeros(size) if rewards is None else rewards)

    def final_rewards_of(self, numbers: np.ndarray) -> np.ndarray:
        """For each transition: what its episode earned after it, in a last step that is not stored."""
        if not len(self.final_rewards):
            return np.zeros(len(numbers), np.float32)
        slots = numbers % self._capacity
        return np.where(self.marks[slots] & CUT, self.final_rewards[slots], np.float32(0))

    def read_flags(self, count: int, newest_only: bool = False) -> None:
        """Take in whatever a program has written to `flags`."""
        if self.flags:
            (dones, timeouts), n_envs = self.flags, len(self.everyone)
            start = max(count - (n_envs if newest_only else self._capacity), 0)
            self.edits += _copy_flags(dones.array, timeouts.array, self.marks, n_envs, start, count)

    def back(self, oldest: int, count: int, is_needed: bool = True) -> np.ndarray:
        """Like `links`, but to the transition before. It is made when first needed, and then kept up."""
        if is_needed and len(self.links) and not len(self.back_links):
            back, numbers = np.zeros(self._capacity, np.uint32), np.arange(oldest, count)
            steps = self.links[numbers % self._capacity]
            linked = (steps > 0) & (numbers + steps < count)
            back[(numbers + steps)[linked] % self._capacity] = steps[linked]
            self.back_links = back
        return self.back_links

    def overwrite(self, slots: np.ndarray | slice, marks: np.ndarray) -> None:
        self.edits += 1
        self.marks[slots] = marks

    def streams(self, oldest: int, count: int) -> np.ndarray:
        """The stream of every transition held. One that has been forgotten gets a number past the last."""
        if not len(self.links):
            return (np.arange(oldest, count) % len(self.everyone)).astype(np.uint32)
        streams = np.zeros(count - oldest, np.uint32)
        known = np.flatnonzero(self.newest >= oldest)
        is_unclaimed = self.links[np.arange(oldest, count) % self._capacity] == 0
        is_unclaimed[self.newest[known] - oldest] = False
        streams[is_unclaimed] = len(self.newest) + np.arange(np.count_nonzero(is_unclaimed))
        streams[self.newest[known] - oldest] = known
        _find_envs(self.links, oldest, streams)
        return streams

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes
            for array in (self.marks, self.links, self.back_links, self.final_rewards, *self._room)
        )

    def slot_arrays(self) -> list[circular.SlotArray]:
        """A chunk changes the entries of its recorder's newest transitions too: the ring must say so."""
        unsettled = self.newest[: len(self.everyone) + 1]
        return [
            circular.SlotArray(each, unsettled, self.edits)
            for each in (self.marks, self.links, self.final_rewards)
            if len(each)
        ]

    def state(self, count: int) -> _saved.State:
        links = self.links[:count] if len(self.links) else None
        state = {"marks": self.marks[:count], "links": links, "chained": self.chained} | self.streams_state()
        return state | {"final_rewards": self.final_rewards[:count]} if len(self.final_rewards) else state

    def restore(self, state: _saved.State, count: int) -> None:
        n_envs, capacity = len(self.everyone), self._capacity
        self.marks = circular.restored(state, "marks", self.marks, count)
        if "final_rewards" in state:
            zeros = np.zeros(capacity, np.float32)
            self.final_rewards = circular.restored(state, "final_rewards", zeros, count)
        self.chained = _saved.field(state, "chained", bool)
        self.restore_streams(state, count)
        valid = (
            self.marks[:count].max(initial=0) <= FIRST | ENDS | UNFINISHED and self.newest.max() == count - 1
        )
        if state.get("links") is None:
            in_turn = np.maximum(count - 1 - (count - 1 - self.everyone) % n_envs, NONE)
            valid = valid and (self.newest[:n_envs] == in_turn).all() and (self.newest[n_envs:] == NONE).all()
        else:
            dtype = np.uint16 if _saved.field(state, "links", np.ndarray).itemsize == 2 else np.uint32
            self.links = circular.restored(state, "links", np.zeros(capacity, dtype), count)
        _saved.expect(valid, "its record of episodes is not valid")
        if "running" not in state:
            self.running[:] = (self.newest >= max(count - capacity, 0)) & (
                self.marks[self.newest % capacity] & ENDS == 0
            )
