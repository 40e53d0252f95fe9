"""The log for frames that repeat runs of pixels, as scrolling and rendered scenes do."""

from math import gcd
from typing import NamedTuple

import numpy as np

from replaybank import _core, _saved
from replaybank._core import MAX_PIXEL, address_of, gather
from replaybank.codec.log import BYTES, FrameLog, Pixels, resized, roomy
from replaybank.codec.records import Chunks

PARENT_OF, KEY_OF, END, LINK = range(4)  # the columns of `links`, and their number
_MIN_BYTES = 64  # of a frame
_MAX_BYTES = 1 << 28
_MAX_DATA = (1 << 32) - 1  # of all records
_FIRST_LEVEL_CACHE = 32 << 10  # each picture of a chain is drawn whole, which is slower for a larger one


class Form(NamedTuple):
    pixel: int  # in bytes
    is_planar: bool
    row: int  # in pixels


class MatchLog(FrameLog):
    """`index[lane, frame + 1]` is a picture's number, and `data` holds the records in the order of those.

    While the log is open they lie in chunks instead, at `addresses`. See `cpp/codec/matches/format.h`.
    """

    NAME = "matches"
    PADDING = _core.WIDE_COPY
    HAS_REFERENCES = True

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self._set_form(
            pixels.size if pixels.size <= MAX_PIXEL else gcd(pixels.size, MAX_PIXEL), pixels.planar
        )
        self.links = np.zeros((1, LINK), np.uint32)
        self.addresses = np.zeros(0, np.int64)
        self.usage = _core.MatchUsage()
        self.coded_chunks = Chunks(self.PADDING)
        self.raw_chunks = Chunks(self.PADDING)

    def _set_form(self, pixel: int, planar: bool) -> None:
        self.form = Form(pixel, planar, self.width if planar else self.width // pixel)

    @staticmethod
    def suits(height: int, width: int) -> bool:
        return _MIN_BYTES <= height * width <= _MAX_BYTES

    def cost(self, bytes_per_frame: float) -> float:
        if self.pixels.is_wide:
            return 1.1 * bytes_per_frame
        if self.pixels.size == 1:  # in grey, tiles are several times faster to write and to read
            return bytes_per_frame + self.frame_size / 10
        return bytes_per_frame + (self.frame_size / 64 if self.frame_size > _FIRST_LEVEL_CACHE else 0)

    def _new_view(self) -> _core.MatchView:
        return _core.match_view(self)

    def _new_encoder(self) -> _core.Encoder:
        return _core.MatchEncoder(len(self.counts))

    def _grow(self, waiting: np.ndarray) -> bool:
        if self._record_bytes + self.frame_size > _MAX_DATA:
            return False
        self._widen_links(self.usage.pictures + len(waiting))
        self._widen_index(waiting)
        for chunks in (self.coded_chunks, self.raw_chunks):
            chunks.make_room(chunks.wanted)
        return True

    def _widen_links(self, pictures: int) -> None:
        if pictures > len(self.addresses):
            room = roomy(pictures) + 16
            self._move(links=resized(self.links, room), addresses=resized(self.addresses, room))

    @property
    def kind(self) -> tuple[object, ...]:
        return *super().kind, *self.form

    def empty(self) -> "MatchLog":
        log = super().empty()
        log.form = self.form
        return log

    def merge(self, source: "MatchLog", lanes: np.ndarray, frames: np.ndarray) -> bool:
        index, links, data = source._pictures(source.index[lanes, frames + 1])
        first = self.usage.pictures
        stop = first + len(links) - 1
        size = links.item(-1, END)
        count = self.counts.item(0)
        if self._record_bytes + size > _MAX_DATA:
            return False
        self._widen_links(stop)
        self._widen_index(np.zeros(len(index), np.int64))
        self.coded_chunks.make_room(size)
        self.addresses[first:stop] = self.coded_chunks.put(data[:size]) + links[:-1, END].astype(np.int64)
        for numbers in (index, links[:, :END]):
            numbers[numbers > 0] += first - 1
        links[:, END] += self._record_bytes
        self.links[first:stop] = links[1:]
        self.index[0, count + 1 : count + 1 + len(index)] = index
        self.usage.pictures = stop
        self.counts[0] += len(index)
        return True

    def memory(self) -> dict[str, int]:
        parts = super().memory()
        parts["index"] += self.links.nbytes + self.addresses.nbytes
        return parts

    @property
    def size(self) -> int:
        return len(self.data) + self.coded_chunks.nbytes + self.raw_chunks.nbytes

    @property
    def _record_bytes(self) -> int:
        return self.links.item(self.usage.pictures - 1, END)

    @property
    def payload(self) -> int:
        return self._record_bytes + self.links[1 : self.usage.pictures].nbytes

    @property
    def amortized_bytes(self) -> int:
        return self.usage.amortized_bytes

    def _pictures(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The index, links and data of a closed log with only the pictures that these entries need."""
        links = self.links[: self.usage.pictures].copy()
        kept = np.zeros(len(links), bool)
        kept[0] = kept[index] = True
        _core.mark_sources(links, kept)
        numbers = (np.cumsum(kept) - 1).astype(np.uint32)
        ends = links[:, END].astype(np.int64)
        sizes = np.diff(ends, prepend=0)
        addresses = (
            self.addresses[: len(links)] if len(self.addresses) else address_of(self.data) + ends - sizes
        )
        ends = np.cumsum(sizes[kept])
        links = links[kept]
        links[:, END] = ends
        links[:, :END] = numbers[links[:, :END]]
        data = np.zeros(ends[-1] + self.PADDING, np.uint8)
        gather(data, ends - sizes[kept], addresses[kept], sizes[kept])
        return numbers[index], links, data

    def closed(self, first: np.ndarray | None = None) -> tuple["MatchLog", np.ndarray]:
        lost = np.zeros_like(self.counts) if first is None else first
        log = MatchLog(len(lost), self.height, self.width, pixels=self.pixels)
        log.form = self.form
        log.counts = self.counts - lost
        log.index, log.links, log.data = self._pictures(self._index_from(lost))
        log.usage.pictures = len(log.links)
        return log, lost

    def has_hidden_frames(self) -> bool:
        return int(np.count_nonzero(np.unique(self.index))) < len(self.links) - 1

    def state(self) -> _saved.State:
        return super().state() | {
            "links": self.links,
            "pixel": self.form.pixel,
            "planar": self.form.is_planar,
        }

    def _check(self, state: _saved.State) -> None:
        pixel = _saved.integer(state, "pixel", 1, MAX_PIXEL)
        planar = _saved.field(state, "planar", bool)
        fits = (pixel == 3 and self.height % 3 == 0) if planar else self.width % pixel == 0
        _saved.expect(fits, "a frame does not divide into its pixels")
        self._set_form(pixel, planar)
        self._move(links=_saved.array(state, "links", np.uint32, None, LINK, written=False))
        links = self.links.astype(np.int64)
        self.usage.pictures = len(links)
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
        _saved.expect(self._new_view().is_sound(), "a record does not hold one picture")
