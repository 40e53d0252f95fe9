"""Making an ordinary bank's ring of a saved one, which may have been an SB3 buffer's."""

import numpy as np

from replaybank import _saved
from replaybank.bank import loading
from replaybank.bank.making import derived
from replaybank.bank.ring import Ring
from replaybank.bank.scope import Scope
from replaybank.schema import action_scales
from replaybank.storage.columns import Column


def own_ring(state: _saved.State) -> Ring:
    """The ring of any saved replay buffer, able to take every value of its spaces."""
    loading.refuse_other_kinds(state)
    ring = loading.saved_ring(state)
    for column in ring.columns[ring.action_columns]:
        if column.kept != column.dtype:  # A program gave an SB3 buffer an array of another type.
            column.as_array(np.promote_types(column.kept, column.dtype), ring.count)
    unscale_actions(ring)
    return _with_own_next_obs(ring) if ring.one_array else ring


def unscale_actions(ring: Ring) -> None:
    """Store the actions as the environment took them, since those that are added will be."""
    if ring.action_scale == action_scales.SB3:
        position = ring.action_columns.start
        scaled = ring.columns[position]
        column = Column(scaled.capacity, scaled.shape, scaled.dtype, is_whole=ring.disk is not None)
        column.fill(ring.given_columns()[position], ring.count)
        ring.columns[position] = column
        ring.action_scale = action_scales.ENV


def _with_own_next_obs(source: Ring) -> Ring:
    """With `optimize_memory_usage`, each step overwrites an observation of the one before."""
    schema, options, fill = derived.copy(source, Scope(), {"seed": 0})
    ring = Ring(schema, options["alpha"] if options["prioritized"] else None, None)
    ring.base = source.base + source.oldest
    ring.take_settings(source)
    fill(ring)
    return ring
