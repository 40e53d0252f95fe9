"""A tile log's changes and blocks as arrays of ids, for the work that is done on a whole log at once.

`cpp/codec/tiles/format.h` describes the format.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from replaybank._core import BLOCK_SIDE as SIDE
from replaybank._core import NARROW_BITS, WIDE_BITS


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


def _resized(numbers: np.ndarray, size: int, to_size: int) -> np.ndarray:
    """Pad or cut little-endian numbers of so many bytes."""
    source = np.ascontiguousarray(numbers).ravel().view(np.uint8)
    target = np.zeros(len(source) // size * to_size, np.uint8)
    for byte in range(min(size, to_size)):
        target[byte::to_size] = source[byte::size]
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
