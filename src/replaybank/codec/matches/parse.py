"""The kernel that turns a picture into tokens: at each place, the copy that saves the most bytes."""

import numpy as np

from replaybank.codec.machine import array_at, clear, copy, inline, kernel, load64, store16
from replaybank.codec.matches.format import (
    ABOVE,
    FAR,
    FIXED,
    KEY,
    LEFT,
    LONG,
    MAX_LENGTH,
    MAX_LITERALS,
    NEAR,
    PARENT,
    WIDE,
    base,
)
from replaybank.codec.vectors import common_bytes

# Size against speed: a token must save this many bytes beyond its own, and one that overlaps costs as much
# time as so many others.
TOKEN_CHARGE, OVERLAP_TOKENS = 4, 6
_HASH_BITS = 14
_LONG_SAMPLE = 24  # bytes; the short sample is 8, or 5 where a pixel is one byte
_MIX_A, _MIX_B, _MIX_C = -0x61C8864680B583EB, 0x2545F4914F6CDD1D, -0x3D4D51C2D82B14B1
_CANDIDATES = 10  # one for each kind without an operand, and one from each hash table
_SOURCES, _SHIFTS, _ADDRESSES = 0, _CANDIDATES, 2 * _CANDIDATES  # the parts of `notes`


def scratch(frame_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two hash tables, notes, and room for the operands and the tokens."""
    return (
        np.empty(2 << _HASH_BITS, np.int32),
        np.empty(_ADDRESSES + 4, np.int64),
        np.empty(frame_size + 2 * WIDE, np.uint8),
    )


@inline
def long_hash(pixels: np.ndarray, at: int) -> int:
    return load64(pixels, at) * _MIX_A + load64(pixels, at + 8) * _MIX_B + load64(pixels, at + 16) * _MIX_C


@inline
def _slots(pixels: np.ndarray, at: int, pixel: int) -> tuple[np.uint64, np.uint64]:
    short, shift = (load64(pixels, at) << (24 if pixel == 1 else 0)) * _MIX_A, np.uint64(64 - _HASH_BITS)
    return np.uint64(short) >> shift, (np.uint64(long_hash(pixels, at)) >> shift) + np.uint64(1 << _HASH_BITS)


@inline
def _remember(hashes: np.ndarray, pixels: np.ndarray, source: int, begin: int, end: int, pixel: int) -> None:
    """An entry is a place plus one, and then a source in two bits."""
    for place in range(begin, min(end, (len(pixels) - _LONG_SAMPLE) // pixel + 1)):
        short, long = _slots(pixels, place * pixel, pixel)
        hashes[short] = hashes[long] = (place + 1) << 2 | source


@inline
def _kind(source: int, shift: int, row: int) -> int:
    """The shortest kind with an operand that reaches so far, or -1."""
    if 0 <= shift - base(NEAR + source, row) < 1 << 8:
        return NEAR + source
    if source == LEFT and 0 <= shift - base(NEAR + ABOVE, row) < 1 << 8:
        return NEAR + ABOVE
    return FAR + source if 0 <= shift - base(FAR + source, row) < 1 << 16 else -1


@kernel
def parse(
    address: int,
    parent: int,
    key: int,
    size: int,
    pixel: int,
    row: int,
    hashes: np.ndarray,
    notes: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Write the record of the picture at `address` to `out`, given the addresses of its sources, or 0.

    Gives the record's size, and the work of decoding it in tokens. A size of `size` means that it did not
    shrink, and nothing useful was written.
    """
    picture, count = array_at(address, size, np.uint8), size // pixel
    reciprocal = -(-(1 << 32) // pixel)
    notes[_ADDRESSES + PARENT], notes[_ADDRESSES + KEY] = parent, key
    notes[_ADDRESSES + ABOVE] = notes[_ADDRESSES + LEFT] = address
    for kind in range(NEAR):
        notes[_SOURCES + kind], notes[_SHIFTS + kind] = ABOVE if kind < FIXED else kind & 3, base(kind, row)
    clear(hashes, 0, 4 * len(hashes))
    for source in range(KEY, PARENT - 1, -1):
        if notes[_ADDRESSES + source]:
            _remember(hashes, array_at(notes[_ADDRESSES + source], size, np.uint8), source, 0, count, pixel)

    at = literals = operands = work = slot = 0
    tokens = len(out)
    while at < count:
        candidates = NEAR
        if at * pixel + _LONG_SAMPLE <= size:
            for entry in _slots(picture, at * pixel, pixel):
                notes[_SOURCES + candidates] = hashes[entry] & 3
                notes[_SHIFTS + candidates] = (hashes[entry] >> 2) - 1 - at
                candidates += hashes[entry] != 0
        gain, kind, length, chosen = 0, FIXED + LEFT, 0, 0
        for candidate in range(candidates):
            source, shift = notes[_SOURCES + candidate], notes[_SHIFTS + candidate]
            most = min(count - at - max(shift, 0), MAX_LENGTH)
            if at + shift < 0 or most <= length or not notes[_ADDRESSES + source]:
                continue
            there = notes[_ADDRESSES + source] + (at + shift) * pixel
            same = (common_bytes(address + at * pixel, there, most * pixel) * reciprocal) >> 32
            if same > length:
                its_kind = candidate if candidate < NEAR else _kind(source, shift, row)
                overlaps = source >= ABOVE and -shift < same and -shift * pixel < WIDE
                saved = (
                    same * pixel
                    - 2
                    - max((its_kind >> 2) - 1, 0)
                    - TOKEN_CHARGE * (1 + OVERLAP_TOKENS * overlaps)
                )
                if saved > gain and its_kind >= 0:
                    gain, kind, length, chosen = saved, its_kind, same, candidate
                    if overlaps:
                        chosen += _CANDIDATES
        code = length if length < LONG else LONG - 1 + length // LONG
        length -= length % LONG if length >= LONG else 0
        _remember(hashes, picture, LEFT, at, at + max(length, 1), pixel)
        if not length:
            at, literals = at + 1, literals + 1
            if literals < MAX_LITERALS and at < count:
                continue
        if operands + literals * pixel + len(out) - tokens + 4 >= size:
            return size, 0
        copy(out, operands, picture, (at - literals) * pixel, literals * pixel)
        operands += literals * pixel
        if kind >= NEAR:
            shift = notes[_SHIFTS + chosen % _CANDIDATES]
            store16(out, operands, shift - base(kind, row))
            notes[_SOURCES + slot], notes[_SHIFTS + slot] = kind & 3, shift
            operands, slot = operands + (kind >> 2) - 1, (slot + 1) & 3
        tokens -= 2
        store16(out, tokens, literals | kind << 4 | code << 8)
        at, literals, work = at + length, 0, work + 1 + OVERLAP_TOKENS * (chosen >= _CANDIDATES)
    for offset in range(len(out) - tokens):
        out[operands + offset] = out[tokens + offset]
    return operands + len(out) - tokens, work
