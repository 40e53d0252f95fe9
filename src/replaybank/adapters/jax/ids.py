"""Ids have 64 bits, and JAX by default 32. So in a JAX program an id is a pair of uint32."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from replaybank.adapters.jax import host
from replaybank.schema import values


def form(shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    return host.form((*shape, 2), np.uint32)


def shape_of(ids: Any) -> tuple[int, ...]:
    """The shape of some ids, packed or plain, without the axis of the pairs."""
    if ids.size and ids.dtype.kind not in "iu":
        raise ValueError(f"ids is {ids.dtype}, but an id is an integer. Pass those of a sampled batch.")
    if ids.dtype != np.uint32:
        return ids.shape
    if ids.shape[-1:] != (2,):
        raise ValueError(
            f"ids has shape {ids.shape}, but in JAX each id is a pair of uint32. Keep that last axis, as in "
            "ids.reshape(-1, 2)."
        )
    return ids.shape[:-1]


def _on_host(ids: Any) -> np.ndarray:
    if host.is_traced(ids):
        raise ValueError("These ids are traced, and have no values yet. Convert them outside jax.jit.")
    return values.numeric("ids", ids)


def unpack_ids(ids: ArrayLike) -> np.ndarray:
    """Turn ids that a JAX program gave into the bank's own, as for `Bank.get`. Call it outside `jax.jit`.

    :param ids: uint32, with a last axis of 2. Ids of another integer dtype are the bank's own already.
    :returns: int64, without that axis
    :raises ValueError: if they are not integers, have lost that axis, or are traced

    Example::

        batch = jax.jit(lambda: sample(bank, 32))()
        assert (bank.get(unpack_ids(batch.id)).obs == batch.obs).all()
    """
    array = _on_host(ids)
    return array.astype(np.int64) if shape_of(array) == array.shape else host.from_words(array, np.int64)


def pack_ids(ids: ArrayLike) -> np.ndarray:
    """Turn the bank's ids into pairs, which `jax.jit` takes whole. It would cut an int64 to 32 bits.

    :param ids: of any shape
    :returns: uint32, with a new last axis of 2
    :raises ValueError: if they are not integers, or are traced

    Example::

        forget = jax.jit(lambda ids: update(bank, ids, reward=jnp.zeros(10)))
        forget(pack_ids(bank.ids[:10]))
    """
    return host.to_words(unpack_ids(ids))
