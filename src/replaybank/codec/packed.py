"""The log for frames that tiles do not suit: each on its own, under zstd or raw.

A record as long as a frame is the frame itself. A shorter one is a filter's code, then one zstd frame.
"""

import ctypes
import threading
from collections.abc import Iterator

import numpy as np
import zstandard

from replaybank import _saved
from replaybank.codec import filters, records
from replaybank.codec.log import BYTES, Pixels
from replaybank.codec.machine import copy, kernel
from replaybank.codec.records import RecordLog
from replaybank.codec.table import CODEC, HEIGHT, WIDTH, Request

DEFAULT_LEVEL = 3  # for whoever asks for zstd, and for comparing filters
# Where zstd is chosen, it is for size. This level saves up to a seventh, and reads as fast.
_CHOSEN_LEVEL = 7
_CALL_BYTES = 600  # the charge for calling zstd from Python, once for each frame
_COPY = -1
_REFILTER_EVERY = 128  # frames


class _Contexts(threading.local):
    """zstd's working memory, shared by all of a thread's logs."""

    def __init__(self) -> None:
        self.compressors: dict[int, zstandard.ZstdCompressor] = {}
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def _pack(frame: np.ndarray, width: int, code: int, level: int = DEFAULT_LEVEL) -> np.ndarray | None:
    """A frame's record under the filter `code`, if the frame can take that filter."""
    if (filtered := filters.apply(code, frame, width)) is None:
        return None
    if level not in _contexts.compressors:
        _contexts.compressors[level] = zstandard.ZstdCompressor(level)
    record = bytes([code]) + _contexts.compressors[level].compress(filtered.data)
    worth_it = 8 * len(record) <= 7 * len(frame)  # a raw frame reads far faster
    return np.frombuffer(record, np.uint8) if worth_it else frame


def _best_filter(frame: np.ndarray, width: int) -> int:
    """Undoing a filter takes time, so each of its parts must save a thirtieth."""
    tried = {code: _pack(frame, width, code) for code in filters.choices(len(frame) // width, width)}
    costs = {code: len(each) * (30 + code.bit_count()) for code, each in tried.items() if each is not None}
    return min(costs, key=costs.__getitem__)


class PackedLog(RecordLog):
    NAME = "zstd"
    SHARES = False

    def __init__(
        self, lanes: int, height: int, width: int, level: int = _CHOSEN_LEVEL, *, pixels: Pixels = BYTES
    ) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self._level, self._filter, self._until_refilter = level, filters.NONE, 0
        self._unpainted = 0  # the colour frames that were written with no palette

    def cost(self, bytes_per_frame: float) -> float:
        """Its time grows with its records. It is the slowest to read, unless a pixel is one whole value."""
        if self.pixels.is_wide:
            return 1.15 * bytes_per_frame
        if self.pixels.size == 1:
            return bytes_per_frame + self.frame_size / 5
        # A palette leaves a third to decode. If even a few frames have too many colours, more will follow.
        unpainted = min(8 * self._unpainted / max(int(self.counts.sum()), 1), 1)
        return 1.2 * bytes_per_frame + max(self.frame_size * (0.01 + 0.2 * unpainted), _CALL_BYTES)

    @staticmethod
    def decode(request: Request, frame_sizes: tuple[int, int]) -> None:
        _decode(request, frame_sizes[0])

    @classmethod
    def compile_reading(cls) -> None:
        super().compile_reading()
        frame = np.zeros(3, np.uint8)
        filters.undo(filters.LEFT, np.frombuffer(bytes(3), np.uint8), 3, frame)

    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        for frame, lane in zip(frames[:count], lanes[:count].tolist(), strict=True):
            self._until_refilter -= 1
            if self._until_refilter < 0 and frame.any():
                self._refilter(frame)
            while (record := _pack(frame, self.width, self._filter, self._level)) is None:
                self._refilter(frame)
            self._write(lane, record)
            if self.pixels.size == 3 and self._filter < filters.PLANE_PALETTE and frame.any():
                self._unpainted += 1
        return True

    def _refilter(self, frame: np.ndarray) -> None:
        palette = filters.PLANE_PALETTE if self.pixels.planar else filters.PIXEL_PALETTE
        fits = self.pixels.size == 3 and filters.apply(palette, frame, self.width) is not None
        self._filter = palette if fits else _best_filter(frame, self.width)
        self._until_refilter = _REFILTER_EVERY

    def _packed_records(self) -> Iterator[memoryview]:
        """Those of a closed log that are not raw frames."""
        sizes = self._sizes()
        is_packed = sizes < self.frame_size
        data = self.data.data
        for end, size in zip(sizes.cumsum()[is_packed].tolist(), sizes[is_packed].tolist(), strict=True):
            yield data[end - size : end]

    def _check(self, state: _saved.State) -> None:
        super()._check(state)
        _saved.expect((self._sizes() <= self.frame_size).all(), "a record is longer than its frame")
        known = filters.choices(self.height, self.width)
        for record in self._packed_records():
            _saved.expect(record and record[0] in known, "a record names a filter that does not exist")
            try:
                declared = zstandard.frame_content_size(record[1:])
            except zstandard.ZstdError:
                declared = -1
            expected = filters.filtered_size(record[0], self.frame_size)
            _saved.expect(declared == expected, "a zstd record does not hold one frame")

    def check_fully(self) -> None:
        try:
            for record in self._packed_records():
                _contexts.decompressor.decompress(record[1:])
        except zstandard.ZstdError as error:
            raise ValueError(
                f"The saved buffer is damaged: a zstd record cannot be read ({error})."
            ) from error


@kernel
def _copy_raw(
    table: np.ndarray,
    codec: int,
    runs: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    size: int,
    stride: int,
    left: np.ndarray,
) -> int:
    """Copy the raw frames, and list what is left to do as (width or _COPY, source, length, target, size)."""
    count, before = 0, -1
    for item in order:
        for side in range(runs.shape[1]):
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            if number < 0 or table[number, CODEC] != codec:
                continue
            about = table[number]
            frame_size = about[HEIGHT] * about[WIDTH]
            for frame in range(end - size // frame_size, end):
                at, shared = records.targets(runs, item, side, before, frame, frame_size, size, stride)
                record = records.record_of(about, lane, frame)
                if len(record) == frame_size:
                    copy(out, at, record, 0, frame_size)
                    continue
                if shared != records.UNSHARED:
                    left[count, 0], left[count, 1] = _COPY, shared
                else:
                    left[count, 0], left[count, 1] = about[WIDTH], record.ctypes.data
                left[count, 2], left[count, 3], left[count, 4] = len(record), at, frame_size
                count += 1
        before = item
    return count


def _decode(request: Request, least_frame: int) -> None:
    left = np.empty((len(request.order) * request.runs.shape[1] * (request.size // least_frame), 5), np.int64)
    target, decompress = request.out.data, _contexts.decompressor.decompress
    try:
        for width, source, length, at, size in left[: _copy_raw(*request, left)].tolist():
            if width == _COPY:
                target[at : at + size] = target[source : source + size]
                continue
            record = ctypes.string_at(source, length)
            frame = decompress(record[1:])
            if record[0] == filters.NONE:
                target[at : at + size] = frame
            else:
                filters.undo(record[0], np.frombuffer(frame, np.uint8), width, request.out[at : at + size])
    except zstandard.ZstdError as error:
        raise ValueError(f"A stored frame is damaged: {error}.") from error
