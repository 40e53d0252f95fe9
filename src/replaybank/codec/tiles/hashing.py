"""The hash table that finds a tile or a block in its dictionary, while a log is open.

A dictionary has one row of bytes for each entry. An entry is compared by its first and its last eight bytes,
which may overlap.

The table is a large part of an open log's memory, so it is nearly full and its slots are packed bit to bit.
A slot has an id above a few bits of that entry's hash, so a search seldom reads any entry but the right one.
The table starts with the number of its slots and the bits of each, as two 32-bit words.
"""

import numpy as np

from replaybank.codec.machine import inline, kernel, load32, load64, store32, store64

# Size against the time of `add`: how full a new table can be, and how full any can get.
FIRST_LOAD, LAST_LOAD = 0.7, 0.9
_TAG_BITS, _HEADER_BITS = 4, 64
_TAG, _LOW = (1 << _TAG_BITS) - 1, 0xFFFFFFFF
_MIX_A, _MIX_B = -0x61C8864680B583EB, 0x2545F4914F6CDD1D

EMPTY = np.zeros(_HEADER_BITS // 8, np.uint8)


@inline
def _search(first: int, last: int, entries: np.ndarray, size: int, table: np.ndarray, added: int) -> int:
    """The id of an entry. If it is not in the table, the id `added` is put there for it."""
    slots, bits = load32(table, 0), load32(table, 4)
    mixed = (first ^ (first >> 31)) * _MIX_A + last
    mixed = (mixed ^ (mixed >> 31)) * _MIX_B
    at, tag = _HEADER_BITS + bits * ((((mixed >> 32) & _LOW) * slots) >> 32), (mixed >> 28) & _TAG
    while True:
        word = load32(table, at >> 3)
        slot = (word >> (at & 7)) & ((1 << bits) - 1)
        if slot == 0:
            store32(table, at >> 3, word | (added << _TAG_BITS | tag) << (at & 7))
            return added
        found = slot >> _TAG_BITS
        if (
            slot & _TAG == tag
            and load64(entries, found * size) == first
            and load64(entries, found * size + size - 8) == last
        ):
            return found
        at = at + bits if at + bits < _HEADER_BITS + slots * bits else _HEADER_BITS


@inline
def intern(first: int, last: int, entries: np.ndarray, size: int, table: np.ndarray, used: np.ndarray) -> int:
    """The id of a tile or a block, added if it is new. `used[0]` counts the entries, and there is room."""
    if first | last == 0:
        return 0
    found = _search(first, last, entries, size, table, used[0])
    if found == used[0]:
        store64(entries, found * size, first)
        store64(entries, found * size + size - 8, last)
        used[0] += 1
    return found


@kernel
def _fill(entries: np.ndarray, used: int, table: np.ndarray) -> None:
    size = entries.shape[1]
    for entry in range(1, used):
        _search(
            load64(entries, entry * size),
            load64(entries, entry * size + size - 8),
            entries,
            size,
            table,
            entry,
        )


def table_for(entries: np.ndarray, used: int, table: np.ndarray) -> np.ndarray:
    """A table of the first `used` entries with room for the others: `table` itself, if it has the room."""
    slots, bits = table[: len(EMPTY)].view(np.uint32).tolist()
    id_bits = (len(entries) - 1).bit_length()
    if len(entries) > LAST_LOAD * slots or id_bits + _TAG_BITS > bits:
        slots, bits = int(len(entries) / FIRST_LOAD) + 1, id_bits + _TAG_BITS
        table = np.zeros((_HEADER_BITS + slots * bits) // 8 + 4, np.uint8)
        table[: len(EMPTY)].view(np.uint32)[:] = slots, bits
        _fill(entries, used, table)
    return table
