"""How a log describes itself to the decoding kernels, so that one call can read from many logs.

A log is one row of int64: the columns below, and then two for each array of its codec's own, which are the
array's address and its number of items.
"""

from typing import Any, NamedTuple

import numpy as np

from replaybank.codec.machine import array_at, inline, macro

# CODEC numbers the codecs within one table. PLACES is the address of `RecordLog.places`, or 0.
CODEC, HEIGHT, WIDTH, LANES, STARTS, INDEX, INDEX_WIDTH, DATA, DATA_SIZE, PLACES, _OWN = range(11)
ALIGNMENT = 64  # of the output, as torch aligns its tensors


class View(NamedTuple):
    """A log's row, and everything that the addresses in it point to."""

    row: np.ndarray
    kept: tuple[object, ...]
    codec: Any  # the log's class


class Request(NamedTuple):
    """What a codec is asked to decode: those items of `order` whose log's CODEC column is `codec`.

    `runs[item, side]` is (log, lane, the number of the frame after the run). The run's `size` bytes go to
    `out[side * stride + item * size]`.
    """

    table: np.ndarray
    codec: int
    runs: np.ndarray
    order: np.ndarray
    out: np.ndarray
    size: int
    stride: int


def own_columns(count: int) -> range:
    """The columns of a codec's own arrays, in the order of its `_arrays`."""
    return range(_OWN, _OWN + 2 * count, 2)


@macro
def own_array(about: np.ndarray, column: int, dtype: Any) -> np.ndarray:
    return array_at(about[column], about[column + 1], dtype)


@macro
def lane_index(about: np.ndarray, lane: int) -> np.ndarray:
    return array_at(about[INDEX] + 4 * lane * about[INDEX_WIDTH], about[INDEX_WIDTH], np.uint32)


@inline
def lane_start(about: np.ndarray, lane: int) -> int:
    """Where a lane's bytes begin. One past the last lane, this is where they all end."""
    return array_at(about[STARTS], about[LANES] + 1, np.int64)[lane]
