"""A bank's random generator, which no copy of the bank and no other process shares.

A copy is seeded from its source's generator and its own number among the copies. A forked child does the same
at its first draw. A `DataLoader` worker uses the seed that torch gave it, which is new in each epoch. So one
seed still decides every draw, and none of this advances the source's generator.
"""

from __future__ import annotations

import os
import sys
import weakref
from functools import cache, cached_property, partial
from multiprocessing.reduction import ForkingPickler
from types import NoneType
from typing import Any

import numpy as np

from replaybank import _saved

_FORK, _WORKER = 1, 2  # so that the number of a child and the seed of a worker never give one stream
_living: dict[int, weakref.ref[Draws]] = {}  # A WeakSet cannot be listed while another thread adds to it.


def _worker_seed() -> int | None:
    loader = sys.modules.get("torch.utils.data")
    worker = loader and loader.get_worker_info()
    return worker.seed if worker else None


class Draws:
    """:param is_inherited: whether other processes may have the same seed without the user's saying so"""

    def __init__(self, seed: int | None, is_inherited: bool = False) -> None:
        self._bits = np.random.PCG64(seed)
        self._generator = np.random.Generator(self._bits)
        self._copies = 0
        self._forks = 0
        if not is_inherited:
            self.bits = self._bits
        self._fork_number = 0  # in a child that has not drawn yet
        self._worker = None if is_inherited else _worker_seed()  # the one that the generator is made for
        _watch_processes()
        key = id(self)
        _living[key] = weakref.ref(self, partial(_living.pop, key))  # Python code there would swallow Ctrl-C.

    def generator(self) -> np.random.Generator:
        self.bits  # noqa: B018
        return self._generator

    @cached_property
    def bits(self) -> np.random.BitGenerator:
        """What the generator draws from. An inherited one becomes this process's own at its first use."""
        worker = _worker_seed()
        if worker is not None and worker != self._worker:
            self._reseed(_WORKER, worker)
        elif self._fork_number:
            self._reseed(_FORK, self._fork_number)
        self._worker = worker
        self._fork_number = 0
        return self._bits

    def _reseed(self, kind: int, number: int) -> None:
        self._bits.state = np.random.PCG64([kind, number, int(self._bits.random_raw())]).state

    def seed_for_copy(self) -> int:
        self.generator()
        self._copies += 1
        return int(self._bits.jumped(self._copies).random_raw())

    def before_fork(self) -> None:
        if self._fork_number or _worker_seed() is not None:
            self.generator()
        self._forks += 1

    def after_fork(self) -> None:
        self._fork_number = self._forks
        vars(self).pop("bits", None)

    def state(self) -> _saved.State:
        return {"generator": self.generator().bit_generator.state, "copies": self._copies}

    @classmethod
    def from_state(cls, state: _saved.State) -> Draws:
        draws = cls(0, is_inherited=True)
        try:
            draws._bits.state = _saved.field(state, "generator", dict)
        except (TypeError, KeyError, OverflowError, IndexError) as error:
            raise ValueError("The saved data is damaged: its random generator is not valid.") from error
        draws._copies = _saved.integer(state, "copies", 0, 1 << 60)
        return draws


class CopySeed:
    """Tells a copy of a bank from a saved one, as part of the state that both are made from.

    `copy.deepcopy` and `multiprocessing` turn it into the seed of a new copy. `pickle` turns it into None.
    """

    def __init__(self, draws: Draws) -> None:
        self._draws = draws

    def __int__(self) -> int:
        return self._draws.seed_for_copy()

    def __deepcopy__(self, memo: object) -> int:
        return int(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()


def _all_draws() -> list[Draws]:
    return [draws for ref in _living.copy().values() if (draws := ref()) is not None]


def _before_fork() -> None:
    for draws in _all_draws():
        draws.before_fork()


def _after_fork() -> None:
    for draws in _all_draws():
        draws.after_fork()


@cache
def _watch_processes() -> None:
    ForkingPickler.register(CopySeed, lambda seed: (int, (int(seed),)))
    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
