"""Drawing batches inside a JAX program, which has to know their shapes before anything is drawn."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from replaybank._arguments import whole_number
from replaybank.adapters.jax import host, ids
from replaybank.adapters.jax.sources import sources, summaries
from replaybank.bank.batches import Batch, Sequences
from replaybank.bank.mixture import Mixture
from replaybank.bank.reading.readable import Readable
from replaybank.schema.schema import DISCOUNT


def _size(name: str, value: Any, least: int) -> int:
    if host.is_traced(value):
        raise ValueError(
            f"{name} is traced, but it decides the batch's shape. Pass a Python int, or list it in the "
            "static_argnames of jax.jit."
        )
    return whole_number(name, value, least)


def _forms(bank: Any, lead: tuple[int, ...], options: Mapping[str, Any]) -> Batch:
    """Those of a `Batch` with these leading axes. They are read off an empty one, which draws nothing."""
    source = sources(bank)[0]
    known = {name: options[name] for name in ("n_steps", "gamma", "keys") if name in options}
    with jax.ensure_compile_time_eval():
        empty = source.get([], **{name: x for name, x in known.items() if not host.is_traced(x)})
    if not isinstance(empty.weight, np.ndarray):
        raise ValueError(
            "This view's batches are on a device, but a JAX program takes them from the host. Leave out "
            "on(device)."
        )
    return jax.tree.map(lambda array: host.form((*lead, *array.shape[1:]), array.dtype), empty)


def _draw(method: Callable[..., Any], forms: Any, sizes: tuple[int, ...], options: Mapping[str, Any]) -> Any:
    inspect.signature(method).bind(*sizes, **options)  # refuses an unknown option while tracing

    def draw(**given: Any) -> Any:
        numbers = {name: x.item() for name, x in given.items() if isinstance(x, np.ndarray) and not x.ndim}
        batch = method(*sizes, **given | numbers)
        return batch._replace(id=ids.pack_ids(batch.id))

    return host.call(draw, forms._replace(id=ids.form(sizes)), **options)


def sample(bank: Readable | Mixture, batch_size: int, **options: Any) -> Batch[jax.Array]:
    """Draw transitions as `Bank.sample` does, anew each time that the program gets here.

    While x64 is off, 64-bit values come as 32-bit ones, and the program stops if that would change one.

    :param bank: a `Bank`, a `View` or a `Mixture`. It may still be empty when the function is traced.
    :param batch_size: the number of transitions; not traced
    :param options: as in `Bank.sample`. Numbers, such as a `beta` that increases, may be traced.
    :returns: a `Batch` of JAX arrays. Each `id` is a pair of uint32: see `unpack_ids`.
    :raises ValueError: if `batch_size` is traced, a key is unknown, or the view is on a device

    Example::

        mean_reward = jax.jit(lambda: sample(bank, 32, n_steps=3).reward.mean())
        assert mean_reward() > 0
    """
    sizes = (_size("batch_size", batch_size, 0),)
    forms = _forms(bank, sizes, options)
    return _draw(bank.sample, forms, sizes, options)


def sample_sequences(
    bank: Readable | Mixture, batch_size: int, length: int, **options: Any
) -> Sequences[jax.Array]:
    """Draw sequences as `Bank.sample_sequences` does, anew each time that the program gets here.

    :param bank: as in `sample`
    :param batch_size: the number of sequences; not traced
    :param length: the number of steps in each; not traced
    :param options: as in `Bank.sample_sequences`. Numbers may be traced.
    :returns: `Sequences` of JAX arrays, with dtypes and ids as in `sample`
    :raises ValueError: as `sample` does

    Example::

        assert jax.jit(lambda: sample_sequences(bank, 16, 8))().obs.shape == (16, 8, 4)
    """
    sizes = _size("batch_size", batch_size, 0), _size("length", length, 1)
    steps = _forms(bank, sizes, options)
    if any(summary.schema.has_discounts for summary in summaries(bank)):
        steps.fields[DISCOUNT] = steps.discount
    flag = host.form(sizes, bool)
    weight = host.form(sizes[:1], steps.weight.dtype)
    forms = Sequences(steps.obs, steps.action, steps.reward, flag, flag, flag, steps.id, weight, steps.fields)
    return _draw(bank.sample_sequences, forms, sizes, options)
