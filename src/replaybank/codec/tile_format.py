"""The tile codec's format.

A *tile* is 4×4 bytes, one vector register. A *block* is 2×2 tile ids. Each distinct tile and block is kept
once, and id 0 is all zeros. A frame is a grid of block ids, and its record is a list of *changes*: a
16-bit block id, then its place in the grid. A key frame's changes apply to the log's base grid, and any
other frame's to the frame before. The changes from a key frame to any frame after it thus form one flat
list, which is replayed with no branch per frame.

An index entry holds the record's end, the distance back to the key frame, and a flag for a frame of zeros.
Such a blank frame, the padding of a new stack, has no changes and leaves the grid as it was.

The kernels bake these numbers in, and saved buffers depend on them: they never change.
"""

from functools import cache

import numpy as np

from replaybank.codec.table import own_columns

TILES, BLOCKS, BASE, ORIGINS = own_columns(4)
SIDE = 8  # of a block, in bytes
MAX_IDS = 1 << 16
OFFSET_MASK = (1 << 23) - 1
BACK_SHIFT, MAX_BACK = 23, 255
BLANK = 1 << 31
NARROW_PLACES = 256  # up to this many places, a change takes three bytes; beyond, four


def can_tile(height: int, width: int) -> bool:
    return min(height, width) >= SIDE and -(-height // SIDE) * -(-width // SIDE) <= MAX_IDS


def change_size(places: int) -> int:
    return 3 if places <= NARROW_PLACES else 4


@cache
def block_origins(height: int, width: int) -> np.ndarray:
    """Each place's byte offset in a frame. The last row and column overlap their neighbours to fit."""
    top = np.minimum(np.arange(0, height, SIDE), height - SIDE)
    left = np.minimum(np.arange(0, width, SIDE), width - SIDE)
    return (top[:, None] * width + left).astype(np.uint32).ravel()
