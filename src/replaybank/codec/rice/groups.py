"""A picture as Rice codes, in groups of 32 bytes, each of which decodes in one vector register.

A byte's *residual* is its difference from a prediction, folded so that 0, -1, 1, -2 ... become 0, 1, 2, 3 ...
A group is predicted from the byte before (LEFT), or else from a *guide*: the row above, or another picture.
Its four-bit *mode* is LEFT or not, plus 0 if every residual is zero, or else `k + 1`.

A code has three parts, each packed from the lowest bit up and padded to a whole byte: the low `k` bits of
every residual; what remains of each, as that many zeros and then a one; and the modes. Groups of zeros take
no room in the first two. Saved buffers depend on all this: it never changes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from replaybank.codec.machine import (
    BYTE,
    WORD,
    byte_sum,
    clear,
    inline,
    intrinsic,
    load64,
    pointer_to,
    store64,
)

GROUP, LEFT = 32, 8
MIN_BYTES = 16 * GROUP  # the modes then take eight bytes, so no load of low bits passes the end of a code
_MAX_K = 6
_BYTES, _WORDS = ir.VectorType(BYTE, GROUP), ir.VectorType(WORD, GROUP // 8)
_EACH_BYTE = 0x0101010101010101
_LOW_HALVES = ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0x00000000FFFFFFFF))  # bits, mask

# For each byte of the unary part: the zeros before each of its ones, a byte apiece; the number of ones; and
# the zeros after the last.
_RUNS = [[len(run) for run in f"{byte:08b}"[::-1].split("1")] for byte in range(256)]
_GAPS = np.array([int.from_bytes(bytes(runs[:-1]), "little") for runs in _RUNS], np.int64)
_ONES = np.array([len(runs) - 1 for runs in _RUNS], np.uint8)
_TAILS = np.array([runs[-1] for runs in _RUNS], np.uint8)


def _lanes(builder: Any, left: Any, right: Any, picks: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(picks))(list(picks)))


def _repeated(builder: Any, kind: Any, value: Any) -> Any:
    vector = builder.insert_element(kind(None), value, WORD(0))
    return _lanes(builder, vector, vector, [0] * kind.count)


@intrinsic
def _fold(typing: Any, residuals: Any, picture: Any, at: Any, guide: Any, guide_at: Any) -> Any:
    """Write one group's residuals."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        actual = builder.load(pointer_to(context, builder, _BYTES, picture, args[1], args[2]), align=1)
        guess = builder.load(pointer_to(context, builder, _BYTES, guide, args[3], args[4]), align=1)
        error = builder.sub(actual, guess)
        folded = builder.xor(builder.add(error, error), builder.ashr(error, _BYTES([7] * GROUP)))
        builder.store(folded, pointer_to(context, builder, _BYTES, residuals, args[0], WORD(0)), align=1)

    return types.void(residuals, picture, types.int64, guide, types.int64), emit


@intrinsic
def _high_sum(typing: Any, residuals: Any, k: Any) -> Any:
    """The sum of one group's residuals, each less its low `k` bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(pointer_to(context, builder, _BYTES, residuals, args[0], WORD(0)), align=1)
        return byte_sum(
            builder, builder.lshr(values, _repeated(builder, _BYTES, builder.trunc(args[1], BYTE)))
        )

    return types.int64(residuals, types.int64), emit


@intrinsic
def _unfold(typing: Any, errors: Any, code: Any, low_at: Any, highs: Any, high_at: Any, k: Any) -> Any:
    """Join one group's low bits to its high parts, and write the differences that they stand for."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        k, words = args[5], _WORDS(None)
        for lane in map(WORD, range(_WORDS.count)):
            at = builder.add(args[2], builder.mul(k, lane))
            word = builder.load(pointer_to(context, builder, WORD, code, args[1], at), align=1)
            words = builder.insert_element(words, word, lane)
        for half, bits in reversed(_LOW_HALVES):  # each moves the later values in a lane to its upper half
            shift = _repeated(builder, _WORDS, builder.sub(WORD(half), builder.mul(k, WORD(half // 8))))
            low = _WORDS([bits] * _WORDS.count)
            words = builder.or_(
                builder.and_(words, low), builder.and_(builder.shl(words, shift), builder.not_(low))
            )
        mask = builder.mul(builder.sub(builder.shl(WORD(1), k), WORD(1)), WORD(_EACH_BYTE))
        high = builder.load(pointer_to(context, builder, _WORDS, highs, args[3], args[4]), align=1)
        high = builder.shl(high, _repeated(builder, _WORDS, k))
        folded = builder.bitcast(
            builder.or_(builder.and_(words, _repeated(builder, _WORDS, mask)), high), _BYTES
        )
        one = _BYTES([1] * GROUP)
        error = builder.xor(builder.lshr(folded, one), builder.sub(_BYTES(None), builder.and_(folded, one)))
        builder.store(error, pointer_to(context, builder, _BYTES, errors, args[0], WORD(0)), align=1)

    return types.void(errors, code, types.int64, highs, types.int64, types.int64), emit


@intrinsic
def _correct(typing: Any, picture: Any, at: Any, errors: Any, guide: Any, guide_at: Any, left: Any) -> Any:
    """Write one group as its prediction plus `errors`. Both predictions cost less than a wrong branch."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums = error = builder.load(pointer_to(context, builder, _BYTES, errors, args[2], WORD(0)), align=1)
        for step in (1, 2, 4, 8):  # running sums within each half, where shifts are cheap
            picks = [i - step if i % 16 >= step else GROUP for i in range(GROUP)]
            sums = builder.add(sums, _lanes(builder, sums, _BYTES(None), picks))
        sums = builder.add(sums, _lanes(builder, sums, _BYTES(None), [GROUP] * 16 + [15] * 16))
        before = builder.load(
            pointer_to(context, builder, BYTE, picture, args[0], builder.sub(args[1], WORD(1)))
        )
        guess = builder.load(pointer_to(context, builder, _BYTES, guide, args[3], args[4]), align=1)
        choices = builder.add(sums, _repeated(builder, _BYTES, before)), builder.add(guess, error)
        left = _repeated(builder, _BYTES, builder.sext(args[5], BYTE))
        result = builder.or_(builder.and_(choices[0], left), builder.and_(choices[1], builder.not_(left)))
        builder.store(result, pointer_to(context, builder, _BYTES, picture, args[0], args[1]), align=1)

    return types.void(picture, types.int64, errors, guide, types.int64, types.boolean), emit


@inline
def _mode_and_bits(residuals: np.ndarray) -> tuple[int, int]:
    total = _high_sum(residuals, 0)
    if total == 0:
        return 0, 0
    k = 0
    for step in range(1, _MAX_K + 1):  # the best k for a geometric distribution of this mean
        k += total + GROUP // 2 > (GROUP + 1) << step
    return k + 1, GROUP * (k + 1) + _high_sum(residuals, k)


@inline
def plan(
    picture: np.ndarray, at: int, guide: np.ndarray, guide_at: int, modes: np.ndarray, spare: np.ndarray
) -> int:
    """Choose the mode of each group from `picture[at]` on, and give the code's size in bits."""
    total = 0
    for group in range(len(modes)):
        offset = group * GROUP
        _fold(spare, picture, at + offset, guide, guide_at + offset)
        mode, bits = _mode_and_bits(spare)
        _fold(spare, picture, at + offset, picture, at + offset - 1)
        left_mode, left_bits = _mode_and_bits(spare)
        modes[group] = left_mode + LEFT if left_bits < bits else mode
        total += min(bits, left_bits) + 4
    return total


@inline
def write(
    picture: np.ndarray,
    at: int,
    guide: np.ndarray,
    guide_at: int,
    modes: np.ndarray,
    spare: np.ndarray,
    code: np.ndarray,
) -> int:
    """Write the code that `plan` chose, and give its size. `code` is twice as long as the picture."""
    clear(code, 0, len(code))
    low_at = bit = 0
    for mode in modes:
        bit += GROUP * max(mode % LEFT - 1, 0)
    for group in range(len(modes)):
        offset, k = group * GROUP, modes[group] % LEFT - 1
        if k < 0:
            continue
        if modes[group] >= LEFT:
            _fold(spare, picture, at + offset, picture, at + offset - 1)
        else:
            _fold(spare, picture, at + offset, guide, guide_at + offset)
        for first in range(0, GROUP, 8):
            word = load64(spare, first) & (((1 << k) - 1) * _EACH_BYTE)
            for half, low in _LOW_HALVES:
                word = (word & low) | ((word & ~low) >> (half - k * half // 8))
            store64(code, low_at, word | load64(code, low_at))
            low_at += k
        for i in range(GROUP):
            bit += spare[i] >> k
            code[np.uint64(bit >> 3)] |= 1 << (bit & 7)
            bit += 1
    end = (bit + 7) >> 3
    for group in range(len(modes)):
        code[end + group // 2] |= modes[group] << (group % 2 * 4)
    return end + (len(modes) + 1) // 2


@inline
def _mode(code: np.ndarray, groups: int, group: int) -> int:
    return (code[np.uint64(len(code) - (groups + 1) // 2 + (group >> 1))] >> ((group & 1) * 4)) & 15


@inline
def _tally(code: np.ndarray, groups: int) -> tuple[int, int]:
    """The bytes of the low bits, and the number of residuals in the code."""
    low_bits = coded = 0
    for group in range(groups):
        k = (_mode(code, groups, group) & 7) - 1
        low_bits, coded = low_bits + max(k, 0), coded + (k >= 0)
    return low_bits * GROUP // 8, coded * GROUP


@inline
def is_sound(code: np.ndarray, groups: int) -> bool:
    """Whether `read` stays within bounds on this code."""
    unary_end = len(code) - (groups + 1) // 2
    if unary_end < 0:
        return False
    low_end, missing = _tally(code, groups)
    for at in range(low_end, unary_end):
        missing -= _ONES[code[np.uint64(at)]]
    return low_end <= unary_end and missing == 0


@inline
def read(
    code: np.ndarray,
    groups: int,
    picture: np.ndarray,
    at: int,
    guide: np.ndarray,
    guide_at: int,
    spare: np.ndarray,
) -> None:
    """Undo `write`. `spare` is two groups longer than the picture."""
    high_at, zeros = GROUP, 0
    for position in range(_tally(code, groups)[0], len(code) - (groups + 1) // 2):
        byte = code[np.uint64(position)]
        store64(spare, high_at, _GAPS[byte] + zeros)
        high_at += _ONES[byte]
        zeros = (0 if byte else zeros) + _TAILS[byte]
    low_at, high_at = 0, GROUP
    for group in range(groups):
        mode, offset = _mode(code, groups, group), group * GROUP
        k = (mode & 7) - 1
        if k < 0:
            clear(spare, 0, GROUP)
        else:
            _unfold(spare, code, low_at, spare, high_at, k)
            low_at, high_at = low_at + k * GROUP // 8, high_at + GROUP
        _correct(picture, at + offset, spare, guide, guide_at + offset, mode >= LEFT)
