"""What the ways in hand over, and what they need of the ring or the recorder that takes it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaybank import _core
from replaybank.bank.bookkeeping.known_recorders import KnownRecorder
from replaybank.bank.bookkeeping.metas import Entries
from replaybank.bank.bookkeeping.streams import NOBODY, Streams
from replaybank.bank.writing.forms import StepForm
from replaybank.bank.writing.loop import Loop
from replaybank.schema.schema import Schema
from replaybank.schema.tree import Tree


class Recorded(NamedTuple):
    """The rest of some rows that do not come from a step of the environments. Their flags include FIRST."""

    is_copy: bool = False  # they are from another ring
    metas: Entries = ()  # by row
    chunk: tuple[str, KnownRecorder] | None = None  # their recorder, as it stands after them
    skipped: int = 0  # so many rows came before them that would have been pushed out at once
    by_environment: bool = False  # the streams are environments, whose frames are to be encoded as `add` does
    infers: bool = False  # FIRST only says that an observation is not the one that ended the row before
    final_rewards: np.ndarray | None = None  # by row, as `EpisodeIndex.final_rewards`; None for zeros


class Steps(NamedTuple):
    """Transitions, already checked. Every array has an entry for each of `streams`."""

    streams: np.ndarray
    sides: Sequence[Any]  # for each array of the observation: `obs` and `next_obs`, or recorded ones `Coded`
    columns: Sequence[Any]  # in the order of `Ring.columns`
    flags: np.ndarray  # TERMINATED and TRUNCATED
    waiting: tuple[np.ndarray, np.ndarray] | None = None  # new values for `Streams.resetting` and `games`
    cuts: np.ndarray = NOBODY  # the streams whose episodes end before these rows
    priorities: np.ndarray | None = None  # NaN stands for none
    recorded: Recorded | None = None
    cut_rewards: np.ndarray | None = (
        None  # for each of `cuts`, as `EpisodeIndex.final_rewards`; None for zeros
    )


# It is `Steps(streams, sides, columns, flags)`, in a sixth of the time.
new_steps: Callable[..., Steps] = _core.maker_of_four(Steps, tuple(Steps._field_defaults.values()))


class Target(Protocol):
    schema: Schema
    observation: Tree
    action: Tree
    fields: dict[str, Tree]
    form: StepForm
    writing: threading.RLock
    loop: Loop
    most_at_once: int  # rows of one `Steps`, if that is to have several steps of an environment

    @property
    def count(self) -> int: ...

    @property
    def index(self) -> Streams: ...

    @property
    def is_prioritized(self) -> bool: ...

    def continues(self, envs: np.ndarray, obs: Sequence[np.ndarray]) -> np.ndarray:
        """Whether each observation is the one that ended that environment's last transition."""

    def followed(self, envs: np.ndarray) -> np.ndarray:
        """Whether each environment's last transition continued an episode."""

    def last_observations(self, envs: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """New arrays with the `next_obs` of each environment's last transition, and a mask of those held."""

    def keep_discounts(self) -> None:
        """From now on every `Steps` has them as its last column. Those held have 1. Hold `writing`."""

    def add(self, rows: Steps) -> int:
        """Store all of them or none, and give the first one's id."""
