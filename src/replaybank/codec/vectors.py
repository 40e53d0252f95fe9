"""Vector operations on raw addresses. They check no bounds, even under NUMBA_BOUNDSCHECK=1."""

from typing import Any

from llvmlite import ir
from numba.core import types

from replaybank.codec.machine import BYTE, WORD, inline, intrinsic, lowest_bit

_COMPARED = 32


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _mover(count: int) -> Any:
    @intrinsic
    def move(typing: Any, target: Any, source: Any) -> Any:
        """Copy `count` bytes, reading them all before writing any."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            line = ir.VectorType(WORD, count // 8)
            value = builder.load(_at(builder, args[1], line), align=1)
            builder.store(value, _at(builder, args[0], line), align=1)

        return types.void(types.int64, types.int64), emit

    return move


move_half, move_wide = _mover(32), _mover(64)


def _comparer(count: int) -> Any:
    @intrinsic
    def unequal(typing: Any, left: Any, right: Any) -> Any:
        """One bit for each of `count` bytes, set where they differ."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            sides = [builder.load(_at(builder, at, ir.VectorType(BYTE, count)), align=1) for at in args]
            return builder.zext(builder.bitcast(builder.icmp_unsigned("!=", *sides), ir.IntType(count)), WORD)

        return types.int64(types.int64, types.int64), emit

    return unequal


_unequal, _unequal_byte = _comparer(_COMPARED), _comparer(1)


@inline
def common_bytes(left: int, right: int, most: int) -> int:
    """How many bytes agree from two addresses on. Reads no more than `most` at either."""
    same = 0
    while same + _COMPARED <= most:
        bits = _unequal(left + same, right + same)
        if bits:
            return same + lowest_bit(bits)
        same += _COMPARED
    while same < most and not _unequal_byte(left + same, right + same):
        same += 1
    return same


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit
