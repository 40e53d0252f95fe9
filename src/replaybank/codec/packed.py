"""The log that keeps each frame on its own, under zstd or raw. See `cpp/codec/zstd.h`."""

import threading
from collections.abc import Container, Iterator
from functools import partial
from math import inf

import numpy as np
import zstandard

from replaybank import _core, _saved
from replaybank._core import (
    EDGES,
    FILTER_ABOVE,
    FILTER_LEFT,
    FILTER_PLAIN,
    FILTER_RGB,
    PIXEL_PALETTE,
    PLANE_PALETTE,
)
from replaybank.codec.log import BYTES, Pixels
from replaybank.codec.records import RecordLog
from replaybank.codec.threads import on_threads

DEFAULT_LEVEL = 3  # for whoever asks for zstd, and for comparing filters
# Where zstd is chosen, it is for size. This level saves up to a seventh, and reads as fast.
_CHOSEN_LEVEL = 7
_CALL_BYTES = 600  # the charge for starting zstd, once for each frame
_WIDE_CALL_BYTES = 64  # the same for depth and objects, which other codecs read more slowly too
_REFILTER_EVERY = 128  # frames
_NOT_A_FRAME = "a zstd record does not hold one frame"
_VALUE_SIZES = 2, 4, 8  # of the pixels that have filters for edges


class _Contexts(threading.local):
    """zstd's working memory, shared by all of a thread's logs."""

    def __init__(self) -> None:
        self.compressors: dict[int, zstandard.ZstdCompressor] = {}
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def filters_for(height: int, width: int, pixel_sizes: Container[int] = _VALUE_SIZES) -> list[int]:
    directions = [FILTER_PLAIN, FILTER_LEFT, FILTER_ABOVE]
    planar = [*(FILTER_RGB + each for each in directions), PLANE_PALETTE] if height % 3 == 0 else []
    edges = [EDGES + size for size in _VALUE_SIZES if size in pixel_sizes and width % size == 0]
    return directions + planar + ([PIXEL_PALETTE] if width % 3 == 0 else []) + edges


def _pack(frame: np.ndarray, width: int, code: int, level: int = DEFAULT_LEVEL) -> np.ndarray | None:
    """A frame's record under the filter `code`, if the frame can take that filter."""
    if (filtered := _core.apply_filter(code, frame, width)) is None:
        return None
    if level not in _contexts.compressors:
        _contexts.compressors[level] = zstandard.ZstdCompressor(level)
    record = bytes([code]) + _contexts.compressors[level].compress(filtered.data)
    worth_it = 8 * len(record) <= 7 * len(frame)  # a raw frame reads far faster
    return np.frombuffer(record, np.uint8) if worth_it else frame


def _filter_cost(frame: np.ndarray, width: int, code: int) -> float:
    """Undoing a filter takes time, so each of its parts must save a thirtieth, and each edge a bit."""
    if (record := _pack(frame, width, code)) is None:
        return inf
    if code < EDGES:
        return len(record) * (1 + code.bit_count() / 30)
    values = frame.view(f"u{code - EDGES}")
    return len(record) + np.count_nonzero(values[1:] != values[:-1]) / 8


def _best_filter(frame: np.ndarray, width: int, pixel: int) -> int:
    return min(filters_for(len(frame) // width, width, [pixel]), key=partial(_filter_cost, frame, width))


class PackedLog(RecordLog):
    NAME = "zstd"
    SHARES = False

    def __init__(
        self, lanes: int, height: int, width: int, level: int = _CHOSEN_LEVEL, *, pixels: Pixels = BYTES
    ) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self._level = level
        self._filter = FILTER_PLAIN
        self._until_refilter = 0
        self._unpainted = 0  # the colour frames that were written with no palette

    def cost(self, bytes_per_frame: float) -> float:
        """Its time grows with its records. It is the slowest to read, unless a pixel is one whole value."""
        if self.pixels.is_wide:
            return 1.1 * bytes_per_frame + _WIDE_CALL_BYTES
        if self.pixels.size == 1:
            return bytes_per_frame + self.frame_size / 5
        # A palette leaves a third to decode. If even a few frames have too many colours, more will follow.
        unpainted = min(8 * self._unpainted / max(int(self.counts.sum()), 1), 1)
        return 1.2 * bytes_per_frame + max(self.frame_size * (0.01 + 0.2 * unpainted), _CALL_BYTES)

    def _new_view(self) -> _core.LogView:
        return _core.zstd_view(self)

    def _new_encoder(self) -> None:
        return None

    def append(self, frames: np.ndarray, lanes: np.ndarray) -> bool:
        for frame, lane in zip(frames, lanes.tolist(), strict=True):
            self._until_refilter -= 1
            if self._until_refilter < 0 and frame.any():
                self._refilter(frame)
            while (record := _pack(frame, self.width, self._filter, self._level)) is None:
                self._refilter(frame)
            self._write(lane, record)
            if self.pixels.size == 3 and self._filter < PLANE_PALETTE and frame.any():
                self._unpainted += 1
        return True

    def _write(self, lane: int, record: np.ndarray) -> None:
        number = self.counts.item(lane)
        if number + 1 >= self.index.shape[1]:
            self._widen_index(np.array([lane]))
        self.chunks.make_room(len(record))
        self.addresses[lane, number] = self.chunks.put(record)
        self.index[lane, number + 1] = self.index.item(lane, number) + len(record)
        self.counts[lane] = number + 1

    def _refilter(self, frame: np.ndarray) -> None:
        palette = PLANE_PALETTE if self.pixels.planar else PIXEL_PALETTE
        fits = self.pixels.size == 3 and _core.apply_filter(palette, frame, self.width) is not None
        self._filter = palette if fits else _best_filter(frame, self.width, self.pixels.size)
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
        known = filters_for(self.height, self.width)
        for record in self._packed_records():
            _saved.expect(record and record[0] in known, "a record names a filter that does not exist")
            try:
                declared = zstandard.frame_content_size(record[1:])
            except zstandard.ZstdError:
                declared = -1
            expected = _core.filtered_size(record[0], self.frame_size)
            fits = 0 < declared <= expected if record[0] >= EDGES else declared == expected
            _saved.expect(fits, _NOT_A_FRAME)

    def check_fully(self) -> None:
        try:
            for record in self._packed_records():
                filtered = np.frombuffer(_contexts.decompressor.decompress(record[1:]), np.uint8)
                _saved.expect(_core.is_filtered(record[0], filtered, self.frame_size), _NOT_A_FRAME)
        except zstandard.ZstdError as error:
            raise ValueError(f"The saved data is damaged: a zstd record cannot be read ({error}).") from error


def _unpack_groups(frames: _core.PackedFrames, first: int) -> None:
    for group in range(first, frames.groups, frames.threads):
        filtered = np.empty(frames.filtered_size(group), np.uint8)
        try:
            reader = _contexts.decompressor.stream_reader(frames.packed(group).data, read_across_frames=True)
            is_whole = reader.readinto(filtered) == len(filtered) and not reader.read(1)
        except zstandard.ZstdError as error:
            raise ValueError(f"A stored frame is damaged: {error}.") from error
        if not is_whole:
            raise ValueError("A stored frame is damaged: it does not have the size that it should.")
        frames.finish_group(group, filtered)


def unpack(frames: _core.PackedFrames) -> None:
    """Decompress the frames of a batch that the core has left, one call of zstd for each group."""
    on_threads(partial(_unpack_groups, frames), range(min(frames.threads, frames.groups)))
