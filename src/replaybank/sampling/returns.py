"""Summing rewards to the ends of episodes."""

from typing import NamedTuple

import numpy as np

from replaybank import _core
from replaybank.sampling import discounted
from replaybank.sampling.chain import Chain

_NO_TABLE = np.zeros(0, np.float32)
_WORTH_A_TABLE = 16  # once walks have covered one in so many of the steps held


class ToEnd(NamedTuple):
    sums: np.ndarray
    lasts: np.ndarray  # the last transition of each one's episode that is held
    walked: int


def _sum_to_end(chain: Chain, rising: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray, int]:
    return (_core.sum_to_end if chain.has_plain_sums else discounted.to_end)(chain, rising, gamma)


def to_end(chain: Chain, numbers: np.ndarray, gamma: float) -> ToEnd:
    order = numbers.argsort()
    sums, lasts, walked = _sum_to_end(chain, numbers[order], gamma)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return ToEnd(sums[places].astype(np.float32), lasts[places], walked)


class Returns:
    """Walks along the episodes. If a chain that does not change is asked often, it keeps all the answers."""

    _key: object = None
    _walked = 0
    _table = _NO_TABLE  # from the oldest transition on

    def forget(self) -> None:
        vars(self).clear()

    def of(self, chain: Chain, numbers: np.ndarray, gamma: float, version: object) -> np.ndarray:
        """After any change to the rewards or the episodes, pass another `version`, or call `forget`."""
        if self._key != (version, gamma):
            self.forget()
            self._key = version, gamma
        if not len(self._table) and self._walked * _WORTH_A_TABLE > chain.count - chain.oldest:
            sums, _, _ = _sum_to_end(chain, np.arange(chain.oldest, chain.count), gamma)
            self._table = sums.astype(np.float32)
        if len(self._table):
            return self._table[numbers - chain.oldest]
        found = to_end(chain, numbers, gamma)
        self._walked += found.walked
        return found.sums

    @property
    def nbytes(self) -> int:
        return self._table.nbytes
