"""The usual batch, drawn in one call of a kernel: at 32, Python's time would be a third of `sample`.

A batch is usual if it is uniform, of one step, and wanted as it is stored. The kernel draws through NumPy's C
interface, and takes the same numbers as `np.random.randint`, which NumPy has promised never to change.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from numpy.random.mtrand import get_bit_generator
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from replaybank.bank.ring import Ring
from replaybank.buffers.rows import number_in
from replaybank.codec.machine import address_of, array_at, call32, copy, inline, kernel
from replaybank.device.torch_backend import aligned_tensor
from replaybank.sampling.chain import TERMINATED

# The entries of a table: sizes, and then addresses. An action is _PARTS numbers, which may be kept narrower.
_CAPACITY, _ENVS, _REWARD_SIZE, _PARTS, _KEPT_SIZE, _SIZE, _IS_SIGNED = range(7)
_REWARDS, _ACTIONS, _MARKS, _NEXT_UINT32, _STATE = range(7, 12)


@inline
def _below(high: int, table: np.ndarray) -> int:
    """A draw from a single value takes nothing from the generator."""
    mask = high - 1
    for shift in (1, 2, 4, 8, 16):
        mask |= mask >> shift
    while mask > 0:
        drawn = call32(table[_NEXT_UINT32], table[_STATE]) & mask
        if drawn < high:
            return drawn
    return 0


@kernel
def _draw(
    table: np.ndarray,
    count: int,
    places: np.ndarray,
    actions: np.ndarray,
    dones: np.ndarray,
    rewards: np.ndarray,
) -> None:
    capacity, n_envs, parts = table[_CAPACITY], table[_ENVS], table[_PARTS]
    kept_size, size = table[_KEPT_SIZE], table[_SIZE]
    out = array_at(np.int64(actions.ctypes.data), len(places) * parts * size, np.uint8)
    for item in range(len(places)):  # SB3 draws all the rows first
        places[item, 0] = _below(min(count, capacity) // n_envs, table)
    for item in range(len(places)):
        slot = places[item, 0] * n_envs + _below(n_envs, table)
        places[item, 0] = place = 2 * number_in(slot, capacity, count)
        places[item, 1] = place + 1
        dones[item, 0] = array_at(table[_MARKS], capacity, np.uint8)[slot] & TERMINATED != 0
        if table[_REWARD_SIZE] == 4:
            rewards[item, 0] = array_at(table[_REWARDS], capacity, np.float32)[slot]
        else:
            rewards[item, 0] = array_at(table[_REWARDS], capacity, np.int8)[slot]
        action = array_at(table[_ACTIONS] + slot * parts * kept_size, parts * kept_size, np.uint8)
        if kept_size == size:
            copy(out, item * parts * size, action, 0, parts * size)
            continue
        for part in range(parts):
            sign = 255 * (action[(part + 1) * kept_size - 1] >> 7) * table[_IS_SIGNED]
            for byte in range(size):
                out[(item * parts + part) * size + byte] = (
                    action[part * kept_size + byte] if byte < kept_size else sign
                )


class UsualBatches:
    """The addresses of a ring's arrays and of NumPy's generator. It is out of date once one is replaced."""

    def __init__(self, ring: Ring, action_dim: int, action_dtype: np.dtype) -> None:
        self._ring, self._generator = ring, get_bit_generator()
        self._rewards, self._actions = ring.columns[0].array, ring.columns[1].array
        self._marks, self._action_dim, self._action_dtype = ring.boundaries.marks, action_dim, action_dtype
        kept, interface = self._actions.dtype, self._generator.ctypes
        is_widened = kept.kind in "iu" and action_dtype.kind in "iu" and kept.itemsize < action_dtype.itemsize
        self.is_usable = (kept == action_dtype or is_widened) and action_dtype != np.float16
        sizes = [len(self._marks), ring.schema.n_envs, self._rewards.itemsize, action_dim]
        sizes += kept.itemsize, action_dtype.itemsize, kept.kind == "i"
        arrays = map(address_of, (self._rewards, self._actions, self._marks))
        function = ctypes.cast(interface.next_uint32, ctypes.c_void_p).value
        self._table = np.array([*sizes, *arrays, function, interface.state_address], np.int64)
        self._tensor = aligned_tensor if ring.stores[0].geometry.dtype.kind == "f" else th.from_numpy

    def is_current(self) -> bool:
        ring = self._ring
        return (
            ring.columns[0].array is self._rewards
            and ring.columns[1].array is self._actions
            and ring.boundaries.marks is self._marks
            and get_bit_generator() is self._generator
        )

    def begin(self, size: int) -> Callable[[], Any]:
        """Hold the lock of the ring, which is not empty. It gives the function that decodes, with no lock."""
        places, actions = (
            np.empty((size, 2), np.int64),
            np.empty((size, self._action_dim), self._action_dtype),
        )
        dones, rewards = np.empty((size, 1), np.float32), np.empty((size, 1), np.float32)
        with self._generator.lock:
            _draw(self._table, self._ring.count, places, actions, dones, rewards)
        return partial(self._finish, self._ring.stores[0].fetch(places), actions, dones, rewards)

    def _finish(self, pending: Any, actions: np.ndarray, dones: np.ndarray, rewards: np.ndarray) -> Any:
        (obs, next_obs), tensor, aligned = pending(self._ring.threads), th.from_numpy, self._tensor
        return ReplayBufferSamples(
            aligned(obs), tensor(actions), aligned(next_obs), tensor(dones), tensor(rewards)
        )
