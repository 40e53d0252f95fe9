"""The tile codec's format.

A *tile* is 4×4 bytes, one vector register. A *block* is 2×2 tile ids. Each distinct tile and block is kept
once, and id 0 is all zeros. A frame is a grid of block ids, and its record is a list of *changes*: a block
id in the low bits, and its place in the grid above them. A key frame's changes apply to the log's base grid,
and any other frame's to the frame before. The changes from a key frame to any frame after it thus form one
flat list, which is replayed with no branch per frame.

A log starts with the narrowest ids, and widens them if its dictionaries outgrow them: see `Widths`.

An index entry holds the record's end, the distance back to the key frame, and a flag for a frame of zeros.
Such a blank frame, the padding of a new stack, has no changes and leaves the grid as it was.

The kernels bake these numbers in, and saved buffers depend on them: they never change.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from replaybank.codec.machine import inline, kernel, load64, store64
from replaybank.codec.table import own_columns

TILES, BLOCKS, BASE, ORIGINS, WIDTHS = own_columns(5)
SIDE = 8  # of a block, in bytes
TILE_BYTES = 16
NARROW_BITS, WIDE_BITS = 16, 20  # of a tile id; a block id may have any number from one to the other
OFFSET_MASK = (1 << 23) - 1
BACK_SHIFT, MAX_BACK = 23, 255
BLANK = 1 << 31
CHANGE_SIZE, BLOCK_BITS, TILE_BITS = range(3)  # `Widths`, as the kernels see it


class Widths(NamedTuple):
    change_size: int  # in bytes: 3 or 4
    block_bits: int
    tile_bits: int  # a block is four tile ids, from the lowest bit up

    @classmethod
    def fitting(cls, places: int, change_size: int = 3, tile_bits: int = NARROW_BITS) -> "Widths":
        """With changes of at least this size, and all the bits that a place leaves to a block id."""
        place_bits = (places - 1).bit_length()
        change_size = change_size if 8 * change_size - place_bits >= NARROW_BITS else 4
        return cls(change_size, min(8 * change_size - place_bits, WIDE_BITS), tile_bits)


def can_tile(height: int, width: int) -> bool:
    return min(height, width) >= SIDE and -(-height // SIDE) * -(-width // SIDE) <= 1 << 16


@lru_cache(maxsize=16)
def block_origins(height: int, width: int) -> np.ndarray:
    """Each place's byte offset in a frame. The last row and column overlap their neighbours to fit."""
    top = np.minimum(np.arange(0, height, SIDE), height - SIDE)
    left = np.minimum(np.arange(0, width, SIDE), width - SIDE)
    return (top[:, None] * width + left).astype(np.uint32).ravel()


@inline
def tile_ids(blocks: np.ndarray, bits: int, block: int) -> tuple[int, int, int, int]:
    """A block's first eight bytes hold its upper tiles, and its last eight the lower ones."""
    at, mask = block * (bits >> 1), (1 << bits) - 1
    upper, lower = load64(blocks, at), load64(blocks, at + (bits >> 1) - 8)
    return (
        upper & mask,
        (upper >> bits) & mask,
        (lower >> (64 - 2 * bits)) & mask,
        (lower >> (64 - bits)) & mask,
    )


@kernel
def _resize_numbers(target: np.ndarray, to_size: int, source: np.ndarray, size: int) -> None:
    """Pad or cut little-endian numbers of up to eight bytes."""
    count, mask = len(source) // size, -1 if size == 8 else (1 << 8 * size) - 1
    quick = max(count - 8, 0)  # these can be moved as whole words
    for number in range(quick):
        store64(target, number * to_size, load64(source, number * size) & mask)
    for number in range(quick, count):
        for byte in range(to_size):
            target[number * to_size + byte] = source[number * size + byte] if byte < size else 0


def _resized(numbers: np.ndarray, size: int, to_size: int) -> np.ndarray:
    target = np.empty(numbers.nbytes // size * to_size, np.uint8)
    _resize_numbers(target, to_size, np.require(numbers, None, ["C", "W"]).ravel().view(np.uint8), size)
    return target


def unpack_changes(data: np.ndarray, widths: Widths) -> tuple[np.ndarray, np.ndarray]:
    """The block id and the place of each change."""
    changes = _resized(data, widths.change_size, 4).view(np.uint32)
    return changes & ((1 << widths.block_bits) - 1), changes >> widths.block_bits


def pack_changes(blocks: np.ndarray, places: np.ndarray, widths: Widths) -> np.ndarray:
    return _resized(blocks | places << widths.block_bits, 4, widths.change_size)


def unpack_blocks(blocks: np.ndarray, widths: Widths) -> np.ndarray:
    """Four tile ids in each row."""
    if (bits := widths.tile_bits) == NARROW_BITS:
        return blocks.view(np.uint16).astype(np.uint32)
    pairs = _resized(blocks, bits // 4, 8).view(np.uint64)
    return np.stack([pairs & ((1 << bits) - 1), pairs >> bits], 1).astype(np.uint32).reshape(-1, 4)


def pack_blocks(ids: np.ndarray, widths: Widths) -> np.ndarray:
    if widths.tile_bits == NARROW_BITS:
        return ids.astype(np.uint16).view(np.uint8)
    left, right = ids.astype(np.uint64).reshape(-1, 2).T
    return _resized(left | right << widths.tile_bits, 8, widths.tile_bits // 4).reshape(len(ids), -1)
