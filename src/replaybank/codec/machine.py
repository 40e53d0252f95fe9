"""The kernel decorator, and the few machine operations that Numba does not offer.

Every operation takes a C-contiguous array and a byte offset into it, and checks its bounds when
NUMBA_BOUNDSCHECK=1, as Numba's own indexing does.
"""

import gc
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, config, types

from replaybank.codec.cache import KernelCache

BYTE, WORD = ir.IntType(8), ir.IntType(64)
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
_CHECKED = bool(config.BOUNDSCHECK)  # type: ignore[attr-defined]
# Kernels allocate nothing, which lets us switch reference counting off.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _refuse_to_run(*args: Any) -> None:
    raise RuntimeError("replaybank runs only compiled, and NUMBA_DISABLE_JIT is set. Unset it.")


def _undisturbed(compile: Callable[..., Any], *args: Any) -> Any:
    """Hold Ctrl-C back until Numba is done: an interrupt can leave it half set up for good.

    The garbage collector waits too, since it would take a tenth of the time.
    """
    handler, waiting = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return compile(*args)
    was_collecting = gc.isenabled()
    try:
        signal.signal(signal.SIGINT, lambda *call: waiting.append(call))
        gc.disable()
        return compile(*args)
    finally:
        if was_collecting:
            gc.enable()
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(*waiting[0])


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and cache the result. A kernel runs without the GIL."""
    if config.DISABLE_JIT:  # type: ignore[attr-defined]
        return _refuse_to_run
    compiled: Any = numba.njit(function, **_OPTIONS)
    compiled._compile_for_args = partial(_undisturbed, compiled._compile_for_args)
    with suppress(RuntimeError, OSError):  # no folder is writable, or the source is not in a file
        compiled._cache = KernelCache(function)
    return compiled


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel. Called from Python, it runs as plain Python."""
    return extending.register_jitable(forceinline=True, **_OPTIONS)(function)


def macro(function: Callable[..., Any]) -> Callable[..., Any]:
    """A few lines that are pasted into a kernel. Unlike `inline`, it may return an array from `array_at`."""
    return numba.njit(function, inline="always", **_OPTIONS)


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def byte_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, size: Any) -> Any:
    """Emit the address of `size` bytes at `offset` in `array`."""
    fields = context.make_array(array_type)(context, builder, array)
    if _CHECKED:
        end = builder.add(offset, size)
        outside = builder.or_(
            builder.icmp_signed("<", builder.or_(offset, size), WORD(0)),
            builder.icmp_signed(">", end, builder.mul(fields.nitems, fields.itemsize)),
        )
        with builder.if_then(outside, likely=False):
            context.call_conv.return_user_exc(builder, IndexError, ("byte range is out of bounds",))
    return builder.gep(builder.bitcast(fields.data, BYTE.as_pointer()), [offset])


def pointer_to(context: Any, builder: Any, kind: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emit the address of a value of the LLVM type `kind`."""
    size = WORD(context.get_abi_sizeof(kind))
    return builder.bitcast(byte_pointer(context, builder, array_type, array, offset, size), kind.as_pointer())


def byte_sum(builder: Any, vector: Any) -> Any:
    """Emit the sum of a vector of bytes."""
    wide = builder.zext(vector, ir.VectorType(ir.IntType(32), vector.type.count))
    name, prototype = (
        f"llvm.vector.reduce.add.v{wide.type.count}i32",
        ir.FunctionType(ir.IntType(32), [wide.type]),
    )
    return builder.zext(
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), [wide]), WORD
    )


def _loader(bits: int) -> Any:
    @intrinsic
    def load(typing: Any, array: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            at = byte_pointer(context, builder, array, args[0], args[1], WORD(bits // 8))
            return builder.zext(
                builder.load(builder.bitcast(at, ir.IntType(bits).as_pointer()), align=1), WORD
            )

        return types.int64(array, types.int64), emit

    return load


# Unaligned and little-endian. All give int64, so that no arithmetic mixes signed with unsigned.
load16, load32, load64 = _loader(16), _loader(32), _loader(64)


def _storer(kind: Any) -> Any:
    @intrinsic
    def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            at = byte_pointer(context, builder, array, args[0], args[1], WORD(kind.bitwidth // 8))
            builder.store(args[2], builder.bitcast(at, args[2].type.as_pointer()), align=1)

        return types.void(array, types.int64, kind), emit

    return store


store16, store32, store64 = _storer(types.uint16), _storer(types.uint32), _storer(types.int64)


@intrinsic
def copy(typing: Any, target: Any, to: Any, source: Any, start: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        into = byte_pointer(context, builder, target, args[0], args[1], args[4])
        out_of = byte_pointer(context, builder, source, args[2], args[3], args[4])
        cgutils.raw_memcpy(builder, into, out_of, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), emit


@intrinsic
def clear(typing: Any, target: Any, to: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, byte_pointer(context, builder, target, *args), args[2], 0)

    return types.void(target, types.int64, types.int64), emit


@intrinsic
def equal(typing: Any, left: Any, left_at: Any, right: Any, right_at: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a = byte_pointer(context, builder, left, args[0], args[1], args[4])
        b = byte_pointer(context, builder, right, args[2], args[3], args[4])
        prototype = ir.FunctionType(ir.IntType(32), [a.type, b.type, WORD])
        order = builder.call(
            cgutils.get_or_insert_function(builder.module, prototype, "memcmp"), [a, b, args[4]]
        )
        return builder.icmp_signed("==", order, order.type(0))

    return types.boolean(left, types.int64, right, types.int64, types.int64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at, flag = builder.inttoptr(args[0], BYTE.as_pointer()), ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [at.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [at, flag(0), flag(3), flag(1)])

    return types.void(types.int64), emit


@intrinsic
def lowest_bit(typing: Any, word: Any) -> Any:
    """The position of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@intrinsic
def array_at(typing: Any, address: Any, length: Any, dtype: Any) -> Any:
    """A vector over memory that someone else owns, and keeps alive."""
    vector = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, item = context.make_array(vector)(context, builder), context.get_data_type(vector.dtype)
        data, size = builder.inttoptr(args[0], item.as_pointer()), WORD(context.get_abi_sizeof(item))
        context.populate_array(array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return vector(types.int64, types.int64, dtype), emit


@intrinsic
def call32(typing: Any, function: Any, argument: Any) -> Any:
    """Call the C function `uint32_t (*)(void *)` that lies at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = BYTE.as_pointer()
        callee = builder.inttoptr(args[0], ir.FunctionType(ir.IntType(32), [pointer]).as_pointer())
        return builder.zext(builder.call(callee, [builder.inttoptr(args[1], pointer)]), WORD)

    return types.int64(types.int64, types.int64), emit
