"""Recognising the arguments of `Bank.add` that `Ring.add_usual` takes, with as few operations as can be."""

from typing import Any

import numpy as np

from replaybank.bank.express import REFUSED, UsualObservations
from replaybank.bank.reuse import is_same_memory
from replaybank.bank.ring import Ring
from replaybank.storage.plain import PlainStore

_FLOATS, _BOOL, _WHOLE = (np.dtype(np.float32), np.dtype(np.float64)), np.dtype(bool), np.dtype(np.int64)
_REWARD_TYPES, _WHOLE_TYPES = {float, np.float32, np.float64}, {int, np.int64}


class Usual:
    def __init__(self, ring: Ring) -> None:
        schema = ring.schema
        self._lead = lead = (schema.n_envs,) if schema.is_vector else ()
        self._obs = UsualObservations(ring.stores[0], None)
        if not (ring.is_simple and ring.observation.is_flat and ring.action.is_flat):
            return
        self._ring = ring  # not a reader's, which a flush may replace
        obs, action = ring.observation.leaves[0], ring.action.leaves[0]
        self._whole, self._action = action.range, (lead + action.shape, action.dtype)
        self._is_image = not isinstance(
            ring.stores[0], PlainStore
        )  # for others, the kernel compares addresses
        self._none_ended = bytes(schema.n_envs)
        self._is_index = not lead and self._action == ((), _WHOLE)
        is_plain_range = action.range is None or (type(action.range[0]) is int and action.dtype.kind == "i")
        if is_plain_range and obs.range is None and np.float16 not in (action.dtype, obs.dtype):
            self._obs = UsualObservations(ring.stores[0], (lead + obs.shape, obs.dtype))

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any) -> int:
        """The first id, or REFUSED with nothing changed."""
        if not self._obs.match(obs, next_obs) or (self._is_image and is_same_memory(obs, next_obs)):
            return REFUSED
        ring, lead = self._ring, self._lead
        if lead:
            is_usual = (
                type(reward) is type(terminated) is type(truncated) is np.ndarray
                and reward.shape == terminated.shape == truncated.shape == lead
                and terminated.dtype is truncated.dtype is _BOOL
                and terminated.tobytes() == truncated.tobytes() == self._none_ended
                and reward.dtype in _FLOATS
                and reward.flags.carray
            )
        elif (
            is_usual := type(reward) in _REWARD_TYPES
            and (terminated is False or terminated is np.False_)
            and (truncated is False or truncated is np.False_)
        ):
            obs, next_obs, reward = obs[None], next_obs[None], np.array([reward], np.float64)
            if self._is_index and type(action) in _WHOLE_TYPES:
                action = np.array(action)
        if not (
            is_usual
            and type(action) is np.ndarray
            and (action.shape, action.dtype) == self._action
            and action.flags.carray
        ):
            return REFUSED
        kept = ring.columns[1].array.dtype
        if kept != action.dtype and (
            self._whole is None or kept.kind not in "iu" or kept.itemsize > action.itemsize
        ):
            return REFUSED
        with ring.writing:
            if (
                len(ring.boundaries.resetting)
                or len(ring.boundaries.games)
                or ring.metas.blocks
                or ring.loop.resets
            ):
                return REFUSED
            return ring.add_usual(obs, next_obs, action, reward, self._whole)
