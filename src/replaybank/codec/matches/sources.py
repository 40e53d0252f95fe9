"""Choosing a picture's parent and key, without decoding the candidates.

A picture's *signature* has one bit for each of a few hundred short runs of its pixels. The runs are picked by
their content and not their place, so the bits that two signatures share measure how much of one picture can
be copied from the other, even if the scene has scrolled.

Signatures of recent pictures lie on two *shelves*, one for coded pictures and one for raw ones. Each shelf
numbers its entries from 1, and keeps entry `n` in row `n % len(shelf)`.
"""

import numpy as np

from replaybank.codec.machine import clear, inline, kernel
from replaybank.codec.matches.parse import long_hash
from replaybank.codec.vectors import count_bits

# Size against speed. Decoding a token once for each read of a frame is priced at so many bytes, and no frame
# may need more tokens than so many for each 4,096 pixels.
TOKEN_PRICE, MAX_WORK = 0.25, 2400
# Size against the time of `add`: how many of the newest entries of each shelf are compared.
SEARCHED_CODED, SEARCHED_RAW = 384, 128
OWN_RECENT = 8  # and how many of the lane's own, which with many lanes lie further back

WORDS = 32  # of a signature
# After its signature, a row has a hash of the whole picture, the picture's number, the tokens and the
# pictures in its chain, the entry of its parent, and the entry before it in its lane.
DIGEST, NUMBER, WORK, DEPTH, PARENT_ENTRY, BEFORE, COLUMNS = range(WORDS, WORDS + 7)
_RUNS = 512  # about how many are picked
_BYTES_SAVED = 0.22  # for each byte of a picture that shared bits stand for


@inline
def sign(picture: np.ndarray, pixel: int, signature: np.ndarray) -> None:
    """Write the signature and the digest."""
    clear(signature, 0, 8 * WORDS)
    digest, limit = 0, (_RUNS << 32) // (len(picture) // pixel)
    for at in range(0, len(picture) - 23, pixel):
        mixed = long_hash(picture, at)
        mixed = (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D + 0x3C6EF372FE94F82B
        digest, bit = 3 * digest + (mixed >> 3) + (digest >> 40), (mixed >> 21) & (64 * WORDS - 1)
        signature[np.uint64(bit >> 6)] |= np.int64((mixed >> 32) & 0xFFFFFFFF < limit) << (bit & 63)
    signature[DIGEST] = digest


@inline
def _listed(shelf: np.ndarray, newest: int, own: int, searched: int, entries: np.ndarray) -> int:
    """List the entries worth comparing: the newest, the lane's own latest, and the chain of its last."""
    count, gone = 0, max(newest - len(shelf), 0)
    for entry in range(newest, max(newest - searched, gone), -1):
        entries[count], count = entry, count + 1
    for link in range(PARENT_ENTRY, BEFORE + 1):
        entry = own
        for _ in range(OWN_RECENT):
            if entry > gone:
                entries[count] = entry
                count, entry = count + (entry <= newest - searched), shelf[entry % len(shelf), link]
    return count


@kernel
def best(
    shelf: np.ndarray,
    newest: int,
    own: int,
    searched: int,
    wanted: np.ndarray,
    size: int,
    most_work: int,
    most_depth: int,
    entries: np.ndarray,
) -> tuple[int, float, float]:
    """The entry that best supplies the bits in `wanted`, or 0; its worth in bytes, net of the work of
    decoding it; and the most that any entry would save, if that work were free.
    """
    chosen, worth, most_saved, per_bit = 0, 0.0, 0.0, _BYTES_SAVED * size / _RUNS
    for entry in entries[: _listed(shelf, newest, own, searched, entries)]:
        row, shared = shelf[entry % len(shelf)], 0
        for word in range(WORDS):
            shared += count_bits(row[word] & wanted[word])
        net, most_saved = shared * per_bit - TOKEN_PRICE * row[WORK], max(most_saved, shared * per_bit)
        if row[DIGEST] == wanted[DIGEST] and row[DEPTH] <= most_depth:
            return entry, float(size), float(size)  # all but certainly the same picture
        if net > worth and row[WORK] <= most_work and row[DEPTH] <= most_depth:
            chosen, worth = entry, net
    return chosen, worth, most_saved
