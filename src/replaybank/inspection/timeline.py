"""The transitions of a bank or of a record buffer, oldest first, in the one form that `inspect` draws.

A transition is named by its position: 0 is the oldest that is held.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank.bank.bank import Bank
from replaybank.bank.internals import Internals
from replaybank.schema import action_scales


@dataclass(frozen=True)
class EpisodeTable:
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
    episodes: EpisodeTable
    returns: np.ndarray  # of each episode, and then in the shape of a reward
    is_record = False
    is_scale_known = True  # whether the actions are surely as the environment took them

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
        schema = Internals(bank).summary().schema
        held = Internals(bank).step_list()
        self._bank = bank
        self._first_id = held.first_id
        self._envs = held.streams
        self._played = held.played
        self._tree, action, _ = schema.trees()
        self.n_envs = schema.n_envs
        self.rewards = held.rewards
        self.is_scale_known = Internals(bank).summary().action_scale != action_scales.UNKNOWN
        self.observation_shapes = {leaf.label: leaf.shape for leaf in self._tree.leaves}
        self.actions = {leaf.label: array for leaf, array in zip(action.leaves, held.actions, strict=True)}
        spans = held.spans
        finished = held.is_done if of_sb3 else spans.ended
        whole = finished & spans.began
        order = np.lexsort((spans.lasts, ~finished) if of_sb3 else (spans.firsts, ~whole))
        self.episodes = EpisodeTable(
            *(part[order] for part in (spans.firsts, spans.lengths, finished, whole))
        )
        offsets = spans.lengths.cumsum() - spans.lengths  # where each episode begins in `_played`
        self._offsets = offsets[order]
        sums = np.add.reduceat(self.rewards[self._played].astype(float), offsets)
        self.returns = (sums + held.final_rewards)[order]

    def positions(self, episode: int) -> np.ndarray:
        return self._played[self._offsets[episode] :][: self.episodes.lengths[episode]]

    def observations(self, label: str, positions: np.ndarray, following: bool = False) -> np.ndarray:
        batch = self._bank.get(self._first_id + positions)
        arrays = self._tree.split("obs", batch.next_obs if following else batch.obs)
        return arrays[list(self.observation_shapes).index(label)]

    def caption(self, position: int) -> str:
        if self.n_envs == 1 and not np.ptp(self._envs):
            return super().caption(position)
        env = self._envs[position]
        return f"step {np.count_nonzero(self._envs[:position] == env):,}, env {env}"


class RecordTimeline(Timeline):
    """A record does not say where episodes end, so all of it is one unfinished episode."""

    is_record = True

    def __init__(self, record: Any) -> None:
        self.n_envs = 1
        self._frames = record.frames
        if record.rewards is None:  # It only counts its steps.
            self._slots = np.arange(0)
            self.rewards = np.zeros(0)
            self.actions = {"": np.zeros(0)}
        else:
            self._slots = (np.arange(len(record)) + record.pos - len(record)) % record.max_size
            self.rewards = record.rewards[self._slots]
            self.actions = {"": record.actions[self._slots]}
        self.observation_shapes = {} if self._frames is None else {"": tuple(self._frames.shape[1:])}
        count = min(len(self), 1)
        self.episodes = EpisodeTable(
            np.zeros(count, int), np.full(count, len(self)), *np.zeros((2, count), bool)
        )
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
