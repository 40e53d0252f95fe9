"""Calling Python from a JAX program, in program order, and with no value changed on the way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from replaybank.schema.values import survives

_WORD = np.dtype(np.uint32)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_tracing() -> bool:
    """Whether JAX records what is done now, to compile it."""
    return is_traced(jax.device_put(0))


def _is_wide(dtype: Any) -> bool:
    """A callback obeys the x64 setting of the thread that runs it, which may not be the program's. So 64-bit
    values cross as pairs of words.
    """
    return dtype.itemsize == 8 and dtype.kind in "iuf"


def to_words(array: np.ndarray) -> np.ndarray:
    """64-bit values, with a new last axis for their two halves."""
    return np.ascontiguousarray(array).view(_WORD).reshape(*array.shape, 2)


def from_words(words: np.ndarray, dtype: Any) -> np.ndarray:
    return np.array(words, order="C").view(dtype)[..., 0]


def _operand(value: jax.Array) -> jax.Array:
    value = jax.lax.stop_gradient(value)
    return jax.lax.bitcast_convert_type(value, _WORD) if _is_wide(value.dtype) else value


def _received(operand: jax.Array, dtype: Any) -> np.ndarray:
    """A copy. XLA may give two arguments one buffer, which a bank would take for an overwritten `obs`."""
    return from_words(np.asarray(operand), dtype) if _is_wide(dtype) else np.array(operand)


def _kept(value: Any) -> Any:
    """What is known already stays on the host, where JAX cannot narrow it."""
    return np.array(value) if isinstance(value, np.ndarray | jax.Array) else value


def _fitted(path: Any, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype != dtype and not survives(array, dtype):
        raise ValueError(
            f"batch{jax.tree_util.keystr(path)} has {array.dtype} values that would change as {dtype}, which "
            f'is all that JAX has while x64 is off. Call jax.config.update("jax_enable_x64", True), or give '
            f"their space the dtype {dtype}."
        )
    return array.astype(dtype, copy=False)


def form(shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
    """That of a result, in the dtype that JAX has for it now."""
    return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(dtype))


def call(function: Callable[..., Any], result: Any, *args: Any, **options: Any) -> Any:
    """Call `function` with NumPy arrays when the program gets here. `result` has a `form` for each array."""
    given, structure = jax.tree.flatten((args, options))
    # The callback lives as long as the compiled program, so it must hold no tracer.
    traced = {place: value.dtype for place, value in enumerate(given) if is_traced(value)}
    known = [None if is_traced(value) else _kept(value) for value in given]
    forms = jax.tree.leaves(result)
    result_structure: Any = jax.tree.structure(result)

    def run(operands: Sequence[jax.Array]) -> list[np.ndarray]:
        values = known.copy()
        for (place, dtype), operand in zip(traced.items(), operands, strict=True):
            values[place] = _received(operand, dtype)
        host_args, host_options = jax.tree.unflatten(structure, values)
        returned = function(*host_args, **host_options)
        if result_structure != jax.tree.structure(returned):
            raise ValueError(
                "The bank's fields have changed since this function was traced, by add_field or by its first "
                "discount. Make that change before tracing, or call jax.clear_caches() after it."
            )
        found = jax.tree_util.tree_leaves_with_path(returned)
        return [_fitted(*pair, wanted.dtype) for pair, wanted in zip(found, forms, strict=True)]

    def run_in_words(operands: Sequence[jax.Array]) -> list[np.ndarray]:
        return [to_words(array) if _is_wide(array.dtype) else array for array in run(operands)]

    if not traced and not is_tracing():
        # Nothing is being compiled. A callback would be, anew at each call.
        jax.effects_barrier()
        return jax.tree.unflatten(result_structure, jax.device_put(run([])))
    sent = [form((*each.shape, 2), _WORD) if _is_wide(each.dtype) else each for each in forms]
    arrays = io_callback(run_in_words, sent, [_operand(given[place]) for place in traced], ordered=True)
    arrays = [
        jax.lax.bitcast_convert_type(array, wanted.dtype) if _is_wide(wanted.dtype) else array
        for array, wanted in zip(arrays, forms, strict=True)
    ]
    return jax.tree.unflatten(result_structure, arrays)
