"""The transitions of a bank or of a record buffer, oldest first, in the one form that `inspect` draws.

A transition is named by its position: 0 is the oldest that is held.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank.bank.bank import Bank, ring_of
from replaybank.sampling import episodes
from replaybank.sampling.chain import TERMINATED, TRUNCATED


@dataclass(frozen=True)
class Episodes:
    """One entry for each episode of which something is held, in the order that `--episode` numbers them."""

    starts: np.ndarray
    lengths: np.ndarray
    finished: np.ndarray
    whole: np.ndarray  # finished, and held from its first step

    def __len__(self) -> int:
        return len(self.starts)


class Timeline(ABC):
    """The arrays of observations and actions are keyed by their labels, such as `['image']`."""

    n_envs: int
    rewards: np.ndarray
    actions: dict[str, np.ndarray]
    observation_shapes: dict[str, tuple[int, ...]]
    episodes: Episodes
    returns: np.ndarray  # of each episode
    is_record = False
    has_scaled_actions = False

    def __len__(self) -> int:
        return len(self.rewards)

    @abstractmethod
    def positions(self, episode: int) -> np.ndarray:
        """Those of an episode's transitions."""

    @abstractmethod
    def observations(self, label: str, positions: np.ndarray, following: bool = False) -> np.ndarray:
        """Decode one array of the observations at these positions, or of the next observations."""

    def caption(self, position: int) -> str:
        return f"step {position:,}"


class BankTimeline(Timeline):
    """Episodes are numbered as in `bank.episodes`, and the partial ones follow.

    In an SB3 buffer's bank, only an episode that ended with a `done` has finished. Those are numbered first,
    in the order that they ended.
    """

    def __init__(self, bank: Bank, of_sb3: bool = False) -> None:
        self._ring = ring = ring_of(bank)
        self.n_envs, self.has_scaled_actions = ring.schema.n_envs, ring.schema.scaled_actions
        self.observation_shapes = {leaf.label: leaf.shape for leaf in ring.observation.leaves}
        with ring.lock:
            chain, self._oldest = ring.chain, ring.oldest
            numbers, capacity = np.arange(chain.oldest, chain.count), ring.schema.capacity
            columns = ring.columns[0], *ring.columns[ring.action_columns]
            self.rewards, *actions = (column.take(numbers, numbers % capacity) for column in columns)
            self._envs, spans = ring.boundaries.envs(chain.oldest, chain.count), episodes.spans(chain)
        self.actions = {leaf.label: array for leaf, array in zip(ring.action.leaves, actions, strict=True)}
        if of_sb3:
            finished = chain.marks[spans.lasts % capacity] & (TERMINATED | TRUNCATED) != 0
            order = np.lexsort((spans.lasts, ~finished))
        else:
            finished = spans.ended
            order = np.lexsort((spans.firsts, ~(finished & spans.began)))
        parts = spans.firsts - chain.oldest, spans.lengths, finished, finished & spans.began
        self.episodes = Episodes(*(part[order] for part in parts))
        lengths = self.episodes.lengths
        self._played = episodes.transitions(chain, spans.firsts[order], lengths) - chain.oldest
        self._offsets = lengths.cumsum() - lengths  # where each episode begins in `_played`
        self.returns = np.add.reduceat(self.rewards[self._played].astype(float), self._offsets)

    def positions(self, episode: int) -> np.ndarray:
        return self._played[self._offsets[episode] :][: self.episodes.lengths[episode]]

    def observations(self, label: str, positions: np.ndarray, following: bool = False) -> np.ndarray:
        store = self._ring.stores[list(self.observation_shapes).index(label)]
        with self._ring.lock:
            return store.read(2 * (self._oldest + positions) + following)

    def caption(self, position: int) -> str:
        if self.n_envs == 1:
            return super().caption(position)
        env = self._envs[position]
        return f"step {np.count_nonzero(self._envs[:position] == env):,}, env {env}"


class RecordTimeline(Timeline):
    """A record does not say where episodes end, so all of it is one unfinished episode."""

    is_record = True

    def __init__(self, record: Any) -> None:
        self.n_envs, self._frames = 1, record.frames
        if record.rewards is None:  # It only counts its steps.
            self._slots, self.rewards, self.actions = np.arange(0), np.zeros(0), {"": np.zeros(0)}
        else:
            self._slots = (np.arange(len(record)) + record.pos - len(record)) % record.max_size
            self.rewards, self.actions = record.rewards[self._slots], {"": record.actions[self._slots]}
        self.observation_shapes = {} if self._frames is None else {"": tuple(self._frames.shape[1:])}
        count = min(len(self), 1)
        self.episodes = Episodes(np.zeros(count, int), np.full(count, len(self)), *np.zeros((2, count), bool))
        self.returns = np.full(count, self.rewards.sum(dtype=float))

    def positions(self, episode: int) -> np.ndarray:
        return np.arange(len(self))

    def observations(self, label: str, positions: np.ndarray, following: bool = False) -> np.ndarray:
        return np.asarray(self._frames[self._slots[positions]])


def timeline_of(stored: Any) -> Timeline:
    """For anything that `replaybank.load` returns."""
    if isinstance(stored, Bank):
        return BankTimeline(stored)
    return BankTimeline(stored.bank, of_sb3=True) if hasattr(stored, "bank") else RecordTimeline(stored)
