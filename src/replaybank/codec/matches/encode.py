"""The kernel that adds frames to a match log.

Long chains are slow to read, and sources that are quick to read may be poor ones. Each lane adds up what both
have cost it, as its *regret*. Once that passes the price of a raw picture, the next frame is stored raw.
"""

import numpy as np

from replaybank.codec import colours
from replaybank.codec.machine import array_at, copy, equal, kernel
from replaybank.codec.matches import sources
from replaybank.codec.matches.decode import picture
from replaybank.codec.matches.format import (
    ADDRESSES,
    END,
    FORM,
    KEY_OF,
    LINK,
    LINKS,
    MAX_CHAIN,
    PARENT_OF,
    PIXEL,
    PLANAR,
    ROW,
)
from replaybank.codec.matches.parse import parse
from replaybank.codec.matches.sources import BEFORE, DEPTH, NUMBER, PARENT_ENTRY, WORDS, WORK
from replaybank.codec.table import HEIGHT, WIDTH, lane_index, own_array

# Size against speed: the regret at which a frame is stored raw, over the bytes that this adds.
PATIENCE = 1.3
PIXELS_PER_TOKEN = 100  # copying so many takes as long as decoding a token

# The entries of `totals`: the pictures, with picture 0; the log's `outlay`; the size of a record that did not
# fit. Then for coded and for raw pictures: the entries made on their shelf, and the free part of their chunk.
PICTURES, OUTLAY, WANTED = range(3)
CODED, RAW, TOTALS = 3, 6, 9
FREE_AT, FREE = 1, 2  # counted from CODED or RAW
LAST_CODED, LAST_RAW, REGRET, LANE_STATE = range(4)  # the columns of `lane_states`


@kernel
def encode(
    frames: np.ndarray,
    lanes: np.ndarray,
    first: int,
    count: int,
    about: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    lane_states: np.ndarray,
    coded: np.ndarray,
    raw: np.ndarray,
    woven: np.ndarray,
    signature: np.ndarray,
    entries: np.ndarray,
    canvases: np.ndarray,
    canvas_notes: np.ndarray,
    hashes: np.ndarray,
    parse_notes: np.ndarray,
    record: np.ndarray,
) -> int:
    """Append `frames[first:count]`, and give the first that was not written because the chunk is full.

    The index, the links and the shelves must have room for them all. The last eight arrays are scratch space.
    """
    links, addresses = own_array(about, LINKS, np.uint32), own_array(about, ADDRESSES, np.int64)
    form, size = own_array(about, FORM, np.int64), about[HEIGHT] * about[WIDTH]
    pixels, wanted = size // form[PIXEL], signature[NUMBER:]
    most_work = sources.MAX_WORK * max(pixels, 4096) // 4096
    for i in range(first, count):
        frame, lane = frames[i], lanes[i]
        state, index, number = lane_states[lane], lane_index(about, lane), np.int64(0)
        if frame[0] == 0 and equal(frame, 0, frame, 1, size - 1):
            index[counts[lane] + 1] = 0
            counts[lane] += 1
            continue
        if form[PLANAR]:
            colours.to_pixels(frame, woven)
            frame = woven
        sources.sign(frame, form[PIXEL], signature)
        copy(wanted, 0, signature, 0, 8 * NUMBER)

        # The better of the two shelves gives the parent. The key is the raw picture that adds the most to it.
        entry, worth, ideal = sources.best(
            coded,
            totals[CODED],
            state[LAST_CODED],
            np.int64(sources.SEARCHED_CODED),
            wanted,
            size,
            most_work,
            np.int64(MAX_CHAIN - 1),
            entries,
        )
        parent = key = work = depth = np.int64(0)  # a plain 0 would compile each callee a second time
        for turn in range(2):
            found, its_worth, its_ideal = sources.best(
                raw,
                totals[RAW],
                state[LAST_RAW],
                np.int64(sources.SEARCHED_RAW),
                wanted,
                size,
                most_work,
                depth,
                entries,
            )
            if turn:
                key = raw[found % len(raw), NUMBER] if found else np.int64(0)
                break
            if its_worth >= worth:
                entry, worth = 0, its_worth
            ideal = max(ideal, its_ideal)
            if entry or found:
                row = coded[entry % len(coded)] if entry else raw[found % len(raw)]
                parent, work, depth = row[NUMBER], row[WORK], row[DEPTH]
                for word in range(WORDS):
                    wanted[word] &= ~row[word]

        parent_at = picture(about, parent, canvases, canvas_notes)
        if parent and equal(frame, 0, array_at(parent_at, size, np.uint8), 0, size):
            number = parent
        else:
            length, own_work = parse(
                np.int64(frame.ctypes.data),
                parent_at,
                addresses[key],
                size,
                form[PIXEL],
                form[ROW],
                hashes,
                parse_notes,
                record,
            )
            own_work += pixels // PIXELS_PER_TOKEN
            regret = np.int64(ideal - worth + sources.TOKEN_PRICE * own_work)
            is_raw = state[REGRET] + regret >= PATIENCE * (size - length)
            stored, made, last = (size, RAW, LAST_RAW) if is_raw else (length, CODED, LAST_CODED)
            if stored > totals[made + FREE]:
                totals[WANTED] = stored
                return i
            copy(
                array_at(totals[made + FREE_AT], stored, np.uint8), 0, frame if is_raw else record, 0, stored
            )
            number = totals[PICTURES]
            addresses[number], links[LINK * number + END] = (
                totals[made + FREE_AT],
                links[LINK * (number - 1) + END] + stored,
            )
            links[LINK * number + PARENT_OF], links[LINK * number + KEY_OF] = (
                (0, 0) if is_raw else (parent, key)
            )
            totals[PICTURES] += 1
            totals[made + FREE_AT] += stored
            totals[made + FREE] -= stored
            totals[OUTLAY] += min(length + np.int64(regret / PATIENCE), size) + 4 * LINK
            state[REGRET] = 0 if is_raw else state[REGRET] + regret

            shelf = raw if is_raw else coded
            totals[made] += 1
            row = shelf[totals[made] % len(shelf)]
            copy(row, 0, signature, 0, 8 * NUMBER)
            row[NUMBER], row[BEFORE], state[last] = number, state[last], totals[made]
            row[WORK], row[DEPTH], row[PARENT_ENTRY] = (
                (0, 0, 0) if is_raw else (work + own_work, depth + 1, entry)
            )
        index[counts[lane] + 1] = number
        counts[lane] += 1
    return count
