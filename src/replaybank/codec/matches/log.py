"""The match codec's log. See `format` for the records."""

import ctypes
from math import gcd

import numpy as np

from replaybank import _saved
from replaybank.codec.log import BYTES, Extent, FrameLog, Pixels, frames_of, gather, resized, roomy
from replaybank.codec.machine import address_of, kernel
from replaybank.codec.matches import decode, encode, parse, sources
from replaybank.codec.matches.encode import CODED, FREE, FREE_AT, OUTLAY, PICTURES, RAW, WANTED
from replaybank.codec.matches.format import END, KEY_OF, LINK, MAX_PIXEL, PARENT_OF, WIDE
from replaybank.codec.records import Chunks
from replaybank.codec.table import Request, View

_MIN_BYTES, _MAX_BYTES, _MAX_DATA = 64, 1 << 28, (1 << 32) - 1  # of a frame, and of all records
_FIRST_LEVEL_CACHE = 32 << 10  # each picture of a chain is drawn whole, which is slower for a larger one


@kernel
def _mark_sources(links: np.ndarray, kept: np.ndarray) -> None:
    for number in range(len(kept) - 1, 0, -1):
        if kept[number]:
            kept[links[number, PARENT_OF]] = kept[links[number, KEY_OF]] = True


class _Writer:
    """What only an open log needs. `sources` explains the shelves."""

    def __init__(self, lanes: int) -> None:
        self.lane_states = np.zeros((lanes, encode.LANE_STATE), np.int64)
        self.coded = self.raw = np.zeros((1, sources.COLUMNS), np.int64)
        self.limits = (
            max(sources.SEARCHED_CODED, sources.OWN_RECENT * lanes),
            max(sources.SEARCHED_RAW, 2 * lanes),
        )

    def reserve(self, coded: int, raw: int) -> None:
        """Make room for the entries up to these numbers, unless the shelves have reached their limits."""
        if len(self.coded) <= coded and len(self.coded) < self.limits[0]:
            self.coded = resized(self.coded, min(coded + coded // 4 + 1, self.limits[0]))
        if len(self.raw) <= raw and len(self.raw) < self.limits[1]:
            self.raw = resized(self.raw, min(raw + raw // 4 + 1, self.limits[1]))


class MatchLog(FrameLog):
    """`index[lane, frame + 1]` is a picture's number, and `data` holds the records in the order of those.

    While the log is open they lie in chunks instead, at `addresses`.
    """

    NAME = "matches"
    PADDING = WIDE
    HAS_REFERENCES = True

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self._set_form(
            pixels.size if pixels.size <= MAX_PIXEL else gcd(pixels.size, MAX_PIXEL), pixels.planar
        )
        self.links, self.addresses = np.zeros((1, LINK), np.uint32), np.zeros(0, np.int64)
        self._totals = np.zeros(encode.TOTALS, np.int64)
        self._totals[PICTURES] = 1
        self._chunks = {CODED: Chunks(self.PADDING), RAW: Chunks(self.PADDING)}
        self._writer: _Writer | None = None

    def _set_form(self, pixel: int, planar: bool) -> None:
        self.form = np.array([pixel, planar, self.width if planar else self.width // pixel], np.int64)

    @staticmethod
    def suits(height: int, width: int) -> bool:
        return _MIN_BYTES <= height * width <= _MAX_BYTES

    def cost(self, bytes_per_frame: float) -> float:
        if self.pixels.is_wide:
            return 1.1 * bytes_per_frame
        if self.pixels.size == 1:  # in grey, tiles are several times faster to write and to read
            return bytes_per_frame + self.frame_size / 10
        return bytes_per_frame + (self.frame_size / 64 if self.frame_size > _FIRST_LEVEL_CACHE else 0)

    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        totals, size, done = self._totals, self.frame_size, 0
        if self._record_bytes + count * size > _MAX_DATA:
            return False
        writer = self._writer = self._writer or _Writer(len(self.counts))
        pictures, coded, raw = totals[[PICTURES, CODED, RAW]].tolist()
        writer.reserve(coded + count, raw + count)
        self._make_room(pictures + count)
        self._widen_index(lanes[:count])
        entries = np.empty(sources.SEARCHED_CODED + sources.SEARCHED_RAW + 2 * sources.OWN_RECENT, np.int64)
        woven, signature = np.empty(size, np.uint8), np.empty(2 * sources.NUMBER, np.int64)
        scratch = woven, signature, entries, *decode.scratch(size), *parse.scratch(size)
        while True:
            done = encode.encode(
                frames, lanes, done, count, self.view.row, self.counts,
                totals, writer.lane_states, writer.coded, writer.raw, *scratch,
            )  # fmt: skip
            if done == count:
                return True
            kind = RAW if totals[WANTED] == size else CODED
            chunk = self._chunks[kind].add(int(totals[WANTED]))
            totals[[kind + FREE_AT, kind + FREE]] = address_of(chunk), len(chunk)

    def _make_room(self, pictures: int) -> None:
        if pictures > len(self.addresses):
            room = roomy(pictures) + 16
            self._move(links=resized(self.links, room), addresses=resized(self.addresses, room))

    @property
    def kind(self) -> tuple[object, ...]:
        return *super().kind, *self.form.tolist()

    def empty(self) -> "MatchLog":
        log = super().empty()
        log.form = self.form
        return log

    def graft(self, source: "MatchLog", runs: np.ndarray) -> bool:
        lanes, frames = frames_of(runs)
        index, links, data = source._pictures(source.index[lanes, frames + 1])
        first, size, count = self._totals.item(PICTURES), links.item(-1, END), self.counts.item(0)
        if self._record_bytes + size > _MAX_DATA:
            return False
        self._make_room(stop := first + len(links) - 1)
        self._widen_index(np.zeros(len(index), np.int64))
        if size > self._totals[CODED + FREE]:
            chunk = self._chunks[CODED].add(size)
            self._totals[[CODED + FREE_AT, CODED + FREE]] = address_of(chunk), len(chunk)
        at = self._totals.item(CODED + FREE_AT)
        ctypes.memmove(at, address_of(data), size)
        self.addresses[first:stop] = at + links[:-1, END].astype(np.int64)
        for numbers in (index, links[:, :END]):
            numbers[numbers > 0] += first - 1
        links[:, END] += self._record_bytes
        self.links[first:stop], self.index[0, count + 1 : count + 1 + len(index)] = links[1:], index
        self._totals[[PICTURES, CODED + FREE_AT, CODED + FREE]] += stop - first, size, -size
        self.counts[0] += len(index)
        return True

    def extent(self) -> Extent:
        return self.counts.tobytes(), self._totals.item(PICTURES)

    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.links, self.addresses, self.form

    def _describe(self) -> View:
        row, kept, codec = super()._describe()
        return View(row, (*kept, self._chunks), codec)

    @staticmethod
    def decode(request: Request, frame_sizes: tuple[int, int]) -> None:
        decode.decode(*request, *decode.scratch(frame_sizes[1]))

    def memory(self) -> dict[str, int]:
        parts, writer = super().memory(), self._writer
        parts["index"] += self.links.nbytes + self.addresses.nbytes
        working = writer.lane_states.nbytes + writer.coded.nbytes + writer.raw.nbytes if writer else 0
        return parts | {"working memory": working}

    @property
    def size(self) -> int:
        return len(self.data) + self._chunks[CODED].nbytes + self._chunks[RAW].nbytes

    @property
    def _record_bytes(self) -> int:
        return self.links.item(self._totals.item(PICTURES) - 1, END)

    @property
    def payload(self) -> int:
        return self._record_bytes + self.links[1 : self._totals[PICTURES]].nbytes

    @property
    def outlay(self) -> int:
        return int(self._totals[OUTLAY])

    def _pictures(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The index, links and data of a closed log with only the pictures that these entries need."""
        links = self.links[: self._totals[PICTURES]].copy()
        kept = np.zeros(len(links), bool)
        kept[0] = kept[index] = True
        _mark_sources(links, kept)
        numbers = (np.cumsum(kept) - 1).astype(np.uint32)
        ends = links[:, END].astype(np.int64)
        sizes = np.diff(ends, prepend=0)
        addresses = (
            self.addresses[: len(links)] if len(self.addresses) else address_of(self.data) + ends - sizes
        )
        ends, links = np.cumsum(sizes[kept]), links[kept]
        links[:, END], links[:, :END] = ends, numbers[links[:, :END]]
        data = np.zeros(ends[-1] + self.PADDING, np.uint8)
        gather(data, ends - sizes[kept], addresses[kept], sizes[kept])
        return numbers[index], links, data

    def closed(self, first: np.ndarray | None = None) -> tuple["MatchLog", np.ndarray]:
        lost = np.zeros_like(self.counts) if first is None else first
        log = MatchLog(len(lost), self.height, self.width, pixels=self.pixels)
        log.form, log.counts = self.form, self.counts - lost
        log.index, log.links, log.data = self._pictures(self._index_from(lost))
        log._totals[PICTURES] = len(log.links)
        return log, lost

    def has_hidden_frames(self) -> bool:
        return int(np.count_nonzero(np.unique(self.index))) < len(self.links) - 1

    def state(self) -> _saved.State:
        return super().state() | {
            "links": self.links,
            "pixel": int(self.form[0]),
            "planar": bool(self.form[1]),
        }

    def _check(self, state: _saved.State) -> None:
        pixel, planar = _saved.integer(state, "pixel", 1, MAX_PIXEL), _saved.field(state, "planar", bool)
        fits = (pixel == 3 and self.height % 3 == 0) if planar else self.width % pixel == 0
        _saved.expect(fits, "a frame does not divide into its pixels")
        self._set_form(pixel, planar)
        self._move(links=_saved.array(state, "links", np.uint32, None, LINK, written=False))
        links, self._totals[PICTURES] = self.links.astype(np.int64), len(self.links)
        sizes = np.diff(links[:, END], prepend=0)
        joined = len(links) and not links[0].any() and links[-1, END] + self.PADDING == len(self.data)
        _saved.expect(joined and (sizes[1:] > 0).all(), "record offsets do not match the frame data")
        _saved.expect(sizes.max() <= self.frame_size, "a record is longer than its frame")
        _saved.expect(self.index.max() < len(links), "a frame refers to a picture that does not exist")
        backward = links[1:, :END] < np.arange(1, len(links))[:, None]
        _saved.expect(backward.all(), "a picture refers to one that does not come before it")
        _saved.expect(
            np.isin(sizes[links[:, KEY_OF]], (0, self.frame_size)).all(), "a key is not a raw picture"
        )
        sound = decode.are_sound(self.view.row, np.zeros(len(links), np.int64), np.empty(8, np.int64))
        _saved.expect(sound, "a record does not hold one picture")
