"""What is known of the loop that feeds a bank or a recorder, besides its steps. None of it is saved."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_RESETS = 1 << 16  # that wait for their steps to be added
_MOST_BYTES = 64 << 20


class Reset(NamedTuple):
    """A call of `reset` on the environment that the bank was made for."""

    step: int  # so many steps came before it
    envs: np.ndarray  # a mask of those that it reset
    returned: Any  # the observation itself, which the environment may since have overwritten
    obs: list[np.ndarray]  # a copy of each of its arrays; none if it is not of the bank's space


class First(NamedTuple):
    """An episode's first observation, which came as a `next_obs` and is in no transition yet."""

    after: int  # the number of that environment's transition before
    obs: list[np.ndarray]


class Loop:
    def __init__(self) -> None:
        self.steps = 0  # that the environment has been seen to take
        self.last_ending = -1 << 62  # the number of the last of those that was added and ended an episode
        self.resets: deque[Reset] = deque()
        self.firsts: dict[int, First] = {}  # by environment, if the loop reuses its array
        # By environment and array of the space: a last observation that equalled the next first one.
        self.finals: dict[tuple[int, int], Any] = {}
        self.ale_step: tuple[Any, Any] = None, None  # `terminated` and `info`, if ale-py's vector gave them
        self.own_arrays: Callable[[], Sequence[Any]] = tuple  # what each environment last gave its vector

    def note_reset(self, reset: Reset) -> None:
        self.resets.append(reset)
        size = sum(array.nbytes for array in reset.obs) + reset.envs.nbytes
        while len(self.resets) > max(min(_MOST_RESETS, _MOST_BYTES // size), 1):
            self.resets.popleft()

    def resets_before(self, step: int) -> list[Reset]:
        """Those that came before this step of the environment, oldest first."""
        found = []
        for reset in self.resets:
            if reset.step > step:
                break
            found.append(reset)
        return found

    def forget_resets(self, step: int) -> None:
        """This step has been added."""
        while self.resets and self.resets[0].step <= step:
            self.resets.popleft()

    def forget_firsts(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            self.firsts.pop(env, None)
