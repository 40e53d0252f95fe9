"""Changing stored transitions from inside a JAX program."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.adapters.jax import host, stand_ins
from replaybank.adapters.jax.ids import shape_of, unpack_ids
from replaybank.adapters.jax.sources import sources, summaries
from replaybank.bank.mixture import Mixture
from replaybank.bank.reading.readable import Readable
from replaybank.sampling.chain import NONE
from replaybank.schema import values


def _array(name: str, value: Any) -> Any:
    return (
        jnp.asarray(value)
        if any(map(host.is_traced, jax.tree.leaves(value)))
        else values.numeric(name, value)
    )


def _whole(bank: Any, ids: np.ndarray) -> np.ndarray:
    """Plain ids that went through `jax.jit` have 32 bits. That is enough until the bank gives longer ones."""
    if ids.dtype == np.int32 and (isinstance(bank, Mixture) or summaries(bank)[0].ids.stop > 1 << 31):
        raise ValueError(
            "ids is int32, but these ids need more bits, so JAX has cut them. Pass pack_ids(ids) to the "
            "compiled function, or sample inside it."
        )
    return unpack_ids(ids)


def update(bank: Readable | Mixture, ids: Any, **fields: Any) -> None:
    """Give new rewards or fields as `Bank.update` does, each time that the program gets here.

    :param bank: a `Bank`, a `View` or a `Mixture`
    :param ids: the pairs that this module gives, or the bank's own
    :param fields: as in `Bank.update`, with the shape of the ids before their pairs. No gradient flows here.
    :raises ValueError: as `Bank.update` does, or if the ids have lost their last axis

    Example::

        @jax.jit
        def halve_rewards():
            batch = sample(bank, 32)
            update(bank, batch.id, reward=batch.reward / 2)
    """
    first = sources(bank)[0]
    ids = _array("ids", ids)
    skipped = np.full(shape_of(ids), NONE)
    if not isinstance(bank, Mixture) and any(map(host.is_traced, jax.tree.leaves(fields))):
        first.update(skipped, **stand_ins.keywords(first, fields))  # It checks, and changes no transition.
    host.call(lambda ids, fields: bank.update(_whole(bank, ids), **fields), None, ids, fields)


def update_priorities(bank: Readable | Mixture, ids: Any, priorities: Any) -> None:
    """Give new priorities as `Bank.update_priorities` does, each time that the program gets here.

    :param bank: a `Bank`, a `View` or a `Mixture`
    :param ids: as in `update`
    :param priorities: one for each id. No gradient flows here.
    :raises ValueError: if the bank has no priorities, or there is not one for each id

    Example::

        prioritized = bank.copy(prioritized=True)

        @jax.jit
        def learn():
            batch = sample(prioritized, 32)
            update_priorities(prioritized, batch.id, jnp.abs(batch.reward))

        learn()
    """
    sources(bank)  # refuses what is not a bank
    ids = _array("ids", ids)
    priorities = _array("priorities", priorities)
    if (count := prod(shape_of(ids))) != priorities.size:
        raise ValueError(f"There are {count} ids and {priorities.size} priorities. Give one for each id.")
    if host.is_traced(priorities) and not any(summary.is_prioritized for summary in summaries(bank)):
        raise ValueError("There are no priorities to update. Build the bank with prioritized=True.")
    host.call(lambda ids, new: bank.update_priorities(_whole(bank, ids), new), None, ids, priorities)
