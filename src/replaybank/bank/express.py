"""The usual step, recorded in one call of a kernel: for small observations, Python's time is most of `add`.

A step is usual if it is of all the environments, ends no episode, and has only an action and a reward besides
its one array of observations. Any other, and any whose values need a closer look, takes `Ring.add`.
"""

from functools import partial
from typing import Any

import numpy as np

from replaybank.bank.boundaries import LONGEST_SHORT_LINK, Boundaries, link
from replaybank.codec.machine import address_of, array_at, copy, equal, kernel
from replaybank.storage.base import Store
from replaybank.storage.columns import Column
from replaybank.storage.plain import PlainStore

REFUSED = -1
# The entries of a table: sizes, the range of whole-numbered actions, and then addresses.
_CAPACITY, _ENVS, _STREAMS, _REWARD_SIZE, _ACTION_SIZE, _LINK_SIZE, _HAS_BACK, _LOW, _HIGH = range(9)
_REWARDS, _ACTIONS, _MARKS, _LINKS, _BACK, _NEWEST, _RUNNING, _FOLLOWS, _OBS, _NEXT_OBS, _LATEST = range(
    9, 20
)
_LARGEST_REWARD = 1e30
NO_OBS = np.zeros(0, np.uint8)


@kernel
def _record(
    table: np.ndarray,
    first: int,
    action: np.ndarray,
    reward: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    only_check: bool,
) -> int:
    """The number of episodes found broken off, or REFUSED with nothing changed. It is safe to repeat."""
    capacity, n_envs, size = table[_CAPACITY], table[_ENVS], table[_ACTION_SIZE]
    newest, running = (
        array_at(table[_NEWEST], table[_STREAMS], np.int64),
        array_at(table[_RUNNING], table[_STREAMS], np.bool_),
    )
    given = array_at(np.int64(action.ctypes.data), action.size, action.dtype)
    if newest[n_envs - 1] >= first:
        return 0
    is_usual = table[_LINK_SIZE] != 0 or first % n_envs == 0
    is_usual &= not (obs.size and obs.ctypes.data == next_obs.ctypes.data)  # see `reuse`
    for env in range(n_envs):
        value = np.float32(reward[env]) if abs(reward[env]) <= _LARGEST_REWARD else np.float32(np.nan)
        is_small = (
            -128 <= value <= 127 and value == np.floor(value) and not (value == 0 and np.signbit(value))
        )
        is_usual &= is_small or (table[_REWARD_SIZE] == 4 and value == value)
        is_usual &= (
            table[_LINK_SIZE] != 2
            or capacity <= LONGEST_SHORT_LINK
            or first + env - newest[env] <= LONGEST_SHORT_LINK
        )
    for number in range(len(given) if table[_LOW] <= table[_HIGH] else 0):
        is_usual &= table[_LOW] <= given[number] <= table[_HIGH]
    if not is_usual or only_check:
        return 0 if is_usual else REFUSED

    marks, back = (
        array_at(table[_MARKS], capacity, np.uint8),
        array_at(table[_BACK], capacity * table[_HAS_BACK], np.uint32),
    )
    short_links = array_at(table[_LINKS], capacity * (table[_LINK_SIZE] == 2), np.uint16)
    long_links, follows = (
        array_at(table[_LINKS], capacity, np.uint32),
        array_at(table[_FOLLOWS], n_envs, np.bool_),
    )
    width, obs_bytes, broken = len(given) // n_envs, obs.nbytes // n_envs, 0
    actions = array_at(table[_ACTIONS], capacity * width * size, np.uint8)
    for env in range(n_envs):
        number = first + env
        slot = number % capacity
        if table[_REWARD_SIZE] == 4:
            array_at(table[_REWARDS], capacity, np.float32)[slot] = reward[env]
        else:
            array_at(table[_REWARDS], capacity, np.int8)[slot] = np.float32(reward[env])
        for part in range(width):  # a whole number that fits a narrower type is its first bytes
            copy(actions, (slot * width + part) * size, given, (env * width + part) * given.itemsize, size)
        if obs_bytes:
            latest, at = array_at(table[_LATEST], n_envs * obs_bytes, np.uint8), env * obs_bytes
            follows[env] = equal(latest, at, obs, at, obs_bytes)
            copy(latest, at, next_obs, at, obs_bytes)
            copy(array_at(table[_OBS] + slot * obs_bytes, obs_bytes, np.uint8), 0, obs, at, obs_bytes)
            copy(
                array_at(table[_NEXT_OBS] + slot * obs_bytes, obs_bytes, np.uint8), 0, next_obs, at, obs_bytes
            )
        if table[_LINK_SIZE] == 4:
            broken += link(number, env, 0, follows[env], True, marks, long_links, back, newest, running)
        else:
            broken += link(number, env, 0, follows[env], True, marks, short_links, back, newest, running)
    return broken


class UsualObservations:
    """Recognises the observations that `Express` takes for this store.

    :param form: their shape and dtype, or None if no step can be usual
    """

    def __init__(self, store: Store, form: tuple[tuple[int, ...], np.dtype] | None) -> None:
        self._is_image = not isinstance(store, PlainStore)
        self._form = form if form and (self._is_image or form[1] != np.float16) else None

    def match(self, obs: Any, next_obs: Any) -> bool:
        return (
            type(obs) is type(next_obs) is np.ndarray
            and (obs.shape, obs.dtype) == self._form == (next_obs.shape, next_obs.dtype)
            and (self._is_image or (obs.flags.carray and next_obs.flags.carray))
        )


class Express:
    """The addresses of a ring's arrays. It holds those, and is out of date once the ring has replaced one.

    :param whole: the range that actions must be in; with None, they have their column's dtype
    """

    def __init__(
        self, store: Store, columns: list[Column], boundaries: Boundaries, whole: tuple[int, int] | None
    ) -> None:
        self._is_plain, self._whole = isinstance(store, PlainStore), whole
        self._rewards, self._actions, self._links = columns[0].array, columns[1].array, boundaries.links
        self._newest, self._back = boundaries.newest, boundaries.back_links
        self.follows, self._plain = np.zeros(len(boundaries.everyone), bool), getattr(store, "held", ())
        self._kept = boundaries.marks, boundaries.running
        sizes = [
            len(boundaries.marks),
            len(self.follows),
            len(self._newest),
            self._rewards.itemsize,
            self._actions.itemsize,
        ]
        sizes += [self._links.itemsize * (len(self._links) > 0), len(self._back) > 0, *(whole or (1, 0))]
        arrays = (
            self._rewards,
            self._actions,
            boundaries.marks,
            self._links,
            self._back,
            self._newest,
            boundaries.running,
        )
        table = np.array([*sizes, *map(address_of, (*arrays, self.follows, *self._plain))], np.int64)
        # `_record`, on this table. For a compressed store, it takes NO_OBS, and `follows` has been filled in.
        self.record = partial(_record, table)

    def is_for(
        self, store: Any, columns: list[Column], boundaries: Boundaries, whole: tuple[int, int] | None
    ) -> bool:
        return (
            columns[0].array is self._rewards
            and columns[1].array is self._actions
            and boundaries.links is self._links
            and boundaries.newest is self._newest
            and boundaries.back_links is self._back
            and whole is self._whole
            and (not self._is_plain or store.held is self._plain)
        )
