"""Giving the actions of an SB3 buffer as the environment took them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from replaybank.schema import action_scales
from replaybank.schema.schema import Schema
from replaybank.storage.columns import Column


class Unscaled(Column):
    """Reads a column of SB3's scaled actions. Only `take` may be called."""

    is_plain = False

    def __init__(self, scaled: Column, space: spaces.Space) -> None:
        self._scaled = scaled
        self._space = space

    def take(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return action_scales.to_env(self._scaled.take(numbers, slots), self._space)


def checked_scale(schema: Schema, actions: Sequence[Column], count: int) -> Schema:
    """Before version 7, a buffer was saved as scaled whoever had filled it. Its actions may disprove that."""
    if schema.action_scale == action_scales.SB3 and not action_scales.may_be_scaled(actions[0].array[:count]):
        return replace(schema, action_scale=action_scales.UNKNOWN)
    return schema
