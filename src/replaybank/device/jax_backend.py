"""JAX's devices. JAX owns all the memory and the stream, and the kernels are launched from its callbacks."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.device.backend import BYTE, Backend, Block, Card, Form, Kernels, Launch, PagePart, too_full
from replaybank.schema.values import survives
from replaybank.storage.tracing import refuse_jax_tracing

_ALIGNMENT = 64
_NO_MEMORY = "RESOURCE_EXHAUSTED"  # XLA's status


def card_of(device: Any) -> Card | None:
    """XLA gives CUDA 12.9 as "cuda 12090"."""
    version = re.search(r"cuda (\d+)", device.client.platform_version)
    return None if version is None else Card(device.local_hardware_id, int(version[1]) // 1000)


def _address(buffer: Any) -> int:
    return buffer.__cuda_array_interface__["data"][0]


def _launch(kernels: Kernels, launch: Launch, context: Any, outs: Any, page: Any, turn: Any) -> None:
    kernels.launch(launch, context.stream, _address(page), [_address(each) for each in outs[:-1]])


def _part(page: jax.Array, part: PagePart) -> jax.Array:
    own = page[part.at : part.at + prod(part.shape) * part.dtype.itemsize]
    if part.dtype == bool:
        return (own != 0).reshape(part.shape)
    if part.dtype.itemsize > 1:
        own = own.reshape(-1, part.dtype.itemsize)
    return jax.lax.bitcast_convert_type(own, part.dtype).reshape(part.shape)


@lru_cache(maxsize=256)
def _program(
    kernels: Kernels, parts: tuple[PagePart, ...], launches: tuple[Launch, ...]
) -> Callable[..., Any]:
    """Each launch takes a `turn` from the one before it, so that JAX keeps them in order."""
    from jax.experimental.buffer_callback import buffer_callback

    def run(page: jax.Array, turn: jax.Array) -> Any:
        results = []
        for launch in launches:
            forms = [jax.ShapeDtypeStruct(*form) for form in (*launch.outs, ((1,), BYTE))]
            *outs, turn = buffer_callback(partial(_launch, kernels, launch), forms)(page, turn)
            results.append(outs)
        return [_part(page, part) for part in parts], results, turn

    return jax.jit(run)


@partial(jax.jit, static_argnums=1)
def _zeros(turn: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """With a new `turn`, so that no later launch writes to them before they have been cleared."""
    return jnp.zeros(size, BYTE), ~turn


@jax.jit
def _gather(arrays: Sequence[jax.Array], rows: jax.Array) -> jax.Array:
    return jnp.concatenate(arrays)[rows]


def _is_in_c_order(array: Any) -> bool:
    layout = array.format.layout
    return layout is not None and not layout.tiling and layout.major_to_minor == tuple(range(array.ndim))


class JaxBackend(Backend):
    """Each new size of anything is compiled anew, so sizes that vary are rounded up."""

    def __init__(self, device: Any) -> None:
        refuse_jax_tracing()
        self.device = device
        self.card = card_of(device)
        try:
            self._turn = jax.device_put(np.zeros(1, BYTE), device)
        except Exception as error:
            if self.is_out_of_memory(error):
                raise too_full(device, error) from None
            raise
        self._in_use: deque[tuple[Any, object]] = deque()

    def put(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(self.fitted(array), self.device)

    def gather(self, arrays: Sequence[Any], rows: jax.Array) -> jax.Array:
        return _gather(arrays, rows)

    def rounded(self, size: int) -> int:
        return 1 << (size - 1).bit_length()

    def dtype_for(self, dtype: np.dtype) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(dtype)

    def fitted(self, array: np.ndarray) -> np.ndarray:
        dtype = self.dtype_for(array.dtype)
        if dtype == array.dtype:
            return array
        if not survives(array, dtype):
            raise ValueError(
                f"The batch has {array.dtype} values that would change as {dtype}, which is all that JAX has "
                f'while x64 is off. Call jax.config.update("jax_enable_x64", True), or give their space the '
                f"dtype {dtype}."
            )
        return array.astype(dtype)

    def refuse_recording(self) -> None:
        refuse_jax_tracing()

    def page(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        size = self.rounded(size)
        memory = np.empty(size + _ALIGNMENT, BYTE)
        page = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        return page, page

    def send(
        self, page: np.ndarray, parts: Sequence[PagePart], launches: Sequence[Launch], kept: object = None
    ) -> tuple[list[Any], list[list[Any]]]:
        kernels: Any = self.kernels
        program = _program(kernels, tuple(parts), tuple(launches))
        arrays, results, self._turn = program(self.put(page), self._turn)
        while self._in_use and self._in_use[0][0].is_ready():
            self._in_use.popleft()
        self._in_use.append((self._turn, kept))
        return arrays, results

    def allocate(self, size: int) -> Block:
        size = -(-size >> (shift := max(size.bit_length() - 4, 0))) << shift  # up by at most an eighth
        array, self._turn = _zeros(self._turn, size)
        # A card knows an array's address before it has its values, so this does not wait.
        return Block(array, array.unsafe_buffer_pointer(), size)

    def download(self, array: jax.Array, length: int | None = None) -> np.ndarray:
        return np.array(array if length is None else array[: self.rounded(max(length, 1))])

    def find(self, array: Any) -> tuple[Block, Form] | None:
        if not (isinstance(array, jax.Array) and array.devices() == {self.device}):
            return None
        if array.sharding.memory_kind != self._turn.sharding.memory_kind:  # it is offloaded to the host
            return None
        ordered = array if _is_in_c_order(array) else array.reshape(-1)
        address = ordered.block_until_ready().unsafe_buffer_pointer()
        return Block(ordered, address, array.nbytes), (array.shape, array.dtype)

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, jax.errors.JaxRuntimeError) and hasattr(error, "error_code_string"):
            return error.error_code_string == _NO_MEMORY
        # A repeated call of a jitted function raises a bare ValueError, and older releases have no codes.
        return isinstance(error, RuntimeError | ValueError) and _NO_MEMORY in str(error)
