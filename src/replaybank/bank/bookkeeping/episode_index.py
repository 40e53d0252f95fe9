"""The one record of where episodes begin and end. `cpp/sampling/chain.h` describes its arrays."""

from collections.abc import Callable

import numpy as np

from replaybank import _core, _saved
from replaybank.bank.bookkeeping.streams import NOBODY, Streams
from replaybank.sampling.chain import CUT, DONE, ENDS, FIRST, NO_FINAL, NONE, UNFINISHED, is_dead_end
from replaybank.storage import circular
from replaybank.storage.interrupts import run_to_completion

EndsAt = Callable[[slice | np.ndarray], np.ndarray]  # gives TERMINATED, TRUNCATED or 0 for each of some slots


class EpisodeIndex(Streams):
    __slots__ = "back_links", "chained", "cuts", "final_rewards", "flags", "links"

    def __init__(self, capacity: int, n_envs: int, reward_shape: tuple[int, ...]) -> None:
        self._reward_shape = reward_shape
        self._capacity = capacity
        self.edits = 0  # counts the changes to any flags
        self.cuts = 0  # counts those to the flags of the newest transitions
        super().__init__(n_envs)

    def clear(self) -> None:
        super().clear()
        self.flags = np.zeros(self._capacity, np.uint8)
        self.links: np.ndarray = np.zeros(0, np.uint16)
        self.back_links = np.zeros(0, np.uint32)
        # By slot, where the flags have CUT: the reward of the episode's last step, if that is not stored.
        # It is empty until there is one.
        self.final_rewards = self._no_rewards(0)
        self.chained = False  # whether any `obs` has ever equalled the `next_obs` before it
        self.lacks_finals = False  # whether any transition may have NO_FINAL

    def _no_rewards(self, count: int) -> np.ndarray:
        return np.zeros((count, *self._reward_shape), np.float32)

    def grow(self, capacity: int, count: int) -> None:
        """As `Column.grow`."""
        arrays = {
            name: circular.grown(array, capacity, count)
            for name in ("flags", "links", "back_links", "final_rewards")
            if len(array := getattr(self, name))
        }
        _core.set_together(self, **arrays, _capacity=len(arrays["flags"]))

    def prepare(self, first: int, streams: np.ndarray) -> None:
        """Allocate the links that these transitions will need, without changing any episode."""
        size = _core.link_size_for(self, first, streams)
        if size and not len(self.links):
            links = np.zeros(self._capacity, f"u{size}")
            links[:first] = self.n_envs
            links[self.newest[self.newest != NONE] % self._capacity] = 0
            self.links = links
        elif size > self.links.itemsize:
            self.links = self.links.astype(f"u{size}")

    def cut(self, count: int, streams: np.ndarray) -> None:
        """End the episodes that are in progress in these streams."""
        self.reward_cuts(count, streams, None)
        _core.join_steps(self, count, NOBODY, np.zeros(0, np.uint8), np.zeros(0, bool), streams)

    def _keeps_final_rewards(self, rewards: np.ndarray | None) -> bool:
        if rewards is not None and not len(self.final_rewards):
            self.final_rewards = self._no_rewards(self._capacity)
        return len(self.final_rewards) > 0

    def reward_cuts(self, count: int, streams: np.ndarray, rewards: np.ndarray | None) -> None:
        """Before these streams are cut, note their episodes' final rewards. None stands for zeros."""
        if self._keeps_final_rewards(rewards):
            lasts = self.newest[streams]
            slots = lasts % self._capacity
            is_running = (lasts >= max(count - self._capacity, 0)) & (self.flags[slots] & ENDS == 0)
            self.final_rewards[slots[is_running]] = 0 if rewards is None else rewards[is_running]

    def reward_rows(self, first: int, size: int, rewards: np.ndarray | None) -> None:
        """The same for new transitions, some of which may come with CUT."""
        if self._keeps_final_rewards(rewards):
            _core.write_rows(
                self.final_rewards, first, self._no_rewards(size) if rewards is None else rewards
            )

    def final_rewards_of(self, numbers: np.ndarray) -> np.ndarray:
        """For each transition: what its episode earned after it, in a last step that is not stored."""
        found = self._no_rewards(len(numbers))
        if len(self.final_rewards):
            slots = numbers % self._capacity
            is_cut = self.flags[slots] & CUT != 0
            found[is_cut] = self.final_rewards[slots[is_cut]]
        return found

    def dead_ends(self, numbers: np.ndarray) -> np.ndarray:
        """A mask of those of these transitions that nothing may bootstrap from."""
        return is_dead_end(self.flags[numbers % self._capacity])

    def read_ends(self, ends_at: EndsAt, start: int, count: int) -> None:
        """Take over the ends of the transitions from `start` on, in a ring whose streams step together."""
        capacity = self._capacity
        is_all = count - start >= min(count, capacity)
        slots = slice(count) if is_all else np.arange(start, count) % capacity
        ends = ends_at(slots)
        if len(at := np.flatnonzero(ends != self.flags[slots] & DONE)):
            run_to_completion(self._set_ends, at if isinstance(slots, slice) else slots[at], ends[at], count)

    def _set_ends(self, slots: np.ndarray, ends: np.ndarray, count: int) -> None:
        self.overwrite(slots, self.flags[slots] & ~np.uint8(DONE | NO_FINAL) | ends)
        slots = slots[(count - 1 - slots) % self._capacity >= self.n_envs]  # those with a step after them
        following = (slots + self.n_envs) % self._capacity
        firsts = (self.flags[slots] & ENDS != 0) * np.uint8(FIRST)
        self.flags[following] = self.flags[following] & ~np.uint8(FIRST) | firsts

    def link_back(self, oldest: int, count: int) -> None:
        """Make `back_links`, which are like `links` but to the transition before. They are then kept up."""
        if len(self.links) and not len(self.back_links):
            back = np.zeros(self._capacity, np.uint32)
            numbers = np.arange(oldest, count)
            steps = self.links[numbers % self._capacity]
            linked = (steps > 0) & (numbers + steps < count)
            back[(numbers + steps)[linked] % self._capacity] = steps[linked]
            self.back_links = back

    def overwrite(self, slots: np.ndarray | slice, flags: np.ndarray) -> None:
        self.edits += 1
        self.flags[slots] = flags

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
        _core.fill_streams(self.links, oldest, streams)
        return streams

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes
            for array in (self.flags, self.links, self.back_links, self.final_rewards, *self._room)
        )

    def slot_arrays(self) -> list[circular.SlotArray]:
        """A chunk changes the entries of its recorder's newest transitions too: the ring must say so."""
        unsettled = self.newest[: len(self.everyone) + 1]
        return [
            circular.SlotArray(each, unsettled, self.edits)
            for each in (self.flags, self.links, self.final_rewards)
            if len(each)
        ]

    def state(self, count: int) -> _saved.State:
        links = self.links[:count] if len(self.links) else None
        state = {"marks": self.flags[:count], "links": links, "chained": self.chained} | self.streams_state()
        return state | {"final_rewards": self.final_rewards[:count]} if len(self.final_rewards) else state

    def restore(self, state: _saved.State, count: int) -> None:
        n_envs = len(self.everyone)
        capacity = self._capacity
        self.flags = circular.restored(state, "marks", self.flags, count)
        if "final_rewards" in state:
            zeros = self._no_rewards(capacity)
            self.final_rewards = circular.restored(state, "final_rewards", zeros, count)
        self.chained = _saved.field(state, "chained", bool)
        self.restore_streams(state, count)
        highest = int(self.flags[:count].max(initial=0))
        self.lacks_finals = highest >= NO_FINAL
        valid = highest <= FIRST | ENDS | UNFINISHED | NO_FINAL and self.newest.max() == count - 1
        if state["links"] is None:
            in_turn = np.maximum(count - 1 - (count - 1 - self.everyone) % n_envs, NONE)
            valid = valid and (self.newest[:n_envs] == in_turn).all() and (self.newest[n_envs:] == NONE).all()
        else:
            dtype = np.uint16 if _saved.field(state, "links", np.ndarray).itemsize == 2 else np.uint32
            self.links = circular.restored(state, "links", np.zeros(capacity, dtype), count)
        _saved.expect(valid, "its record of episodes is not valid")
