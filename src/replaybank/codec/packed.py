"""The log for frames that tiles do not suit: each on its own, under zstd or raw.

A record as long as a frame is the frame itself. A shorter one is a filter's code, then one zstd frame.
"""

import threading
from collections.abc import Sequence

import numpy as np
import zstandard

from replaybank.codec import fields, filters, log
from replaybank.codec.log import FrameLog
from replaybank.codec.machine import array_at, copy, kernel

DEFAULT_LEVEL = 3
_COPY = -1
_REFILTER_EVERY = 128  # frames


class _Contexts(threading.local):
    """zstd's working memory, shared by all of a thread's logs."""

    def __init__(self) -> None:
        self.compressors: dict[int, zstandard.ZstdCompressor] = {}
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def unpacking_charge(frame_size: int) -> int:
    """zstd decodes far more slowly than tiles or raw bytes, so it must save this many bytes to be chosen."""
    return max(frame_size // 8, 1)


def pack(frame: np.ndarray, width: int, code: int, level: int = DEFAULT_LEVEL) -> np.ndarray:
    """A frame's record, under the filter `code`."""
    if level not in _contexts.compressors:
        _contexts.compressors[level] = zstandard.ZstdCompressor(level)
    record = bytes([code]) + _contexts.compressors[level].compress(filters.apply(code, frame, width).data)
    worth_it = len(record) + unpacking_charge(len(frame)) <= len(frame)
    return np.frombuffer(record, np.uint8) if worth_it else frame


def best_filter(frame: np.ndarray, width: int) -> int:
    """Undoing a filter takes time, so each of its two parts must save a thirtieth."""
    codes = filters.choices(len(frame) // width)
    return min(codes, key=lambda code: len(pack(frame, width, code)) * (30 + code.bit_count()))


class PackedLog(FrameLog):
    NAME = "zstd"
    OFFSET_MASK = 0xFFFFFFFF

    def __init__(self, lanes: int, height: int, width: int, level: int = DEFAULT_LEVEL) -> None:
        super().__init__(lanes, height, width)
        self._level, self._filter, self._until_refilter = level, filters.NONE, 0

    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        for frame, lane in zip(frames[:count], lanes[:count].tolist(), strict=True):
            self._until_refilter -= 1
            if self._until_refilter < 0 and frame.any():
                self._filter, self._until_refilter = best_filter(frame, self.width), _REFILTER_EVERY
            record, number = pack(frame, self.width, self._filter, self._level), int(self.counts[lane])
            begin = int(self.index[lane, number])
            end = begin + len(record)
            if number + 1 >= self.index.shape[1] or self.starts[lane] + end > self.starts[lane + 1]:
                self._reserve(1, len(record))
            self.data[self.starts[lane] + begin : self.starts[lane] + end] = record
            self.index[lane, number + 1] = end
            self.counts[lane] = number + 1
        return True

    def _check(self) -> None:
        sizes, frame_size, data = self._sizes(), self.height * self.width, self.data.data
        fields.expect((sizes <= frame_size).all(), "a record is longer than its frame")
        ends, sizes = np.cumsum(sizes)[sizes < frame_size], sizes[sizes < frame_size]
        known = np.isin(self.data[ends - sizes], filters.choices(self.height))
        fields.expect(known.all(), "a record names a filter that does not exist")
        for end, size in zip(ends.tolist(), sizes.tolist(), strict=True):
            try:
                declared = zstandard.frame_content_size(data[end - size + 1 : end])
            except zstandard.ZstdError:
                declared = -1
            fields.expect(declared == frame_size, "a zstd record does not hold one frame")


@kernel
def _copy_raw(
    table: np.ndarray, runs: np.ndarray, out: np.ndarray, size: int, stride: int, left: np.ndarray
) -> int:
    """Copy the raw frames, and list what is left to do as (log or _COPY, source, length, target)."""
    count = 0
    for item in range(runs.shape[0]):
        for side in range(runs.shape[1]):
            number, lane, end = runs[item, side, 0], runs[item, side, 1], runs[item, side, 2]
            if number < 0 or table[number, log.CODEC] != log.PACKED:
                continue
            about = table[number]
            frame_size = about[log.HEIGHT] * about[log.WIDTH]
            index = array_at(
                about[log.INDEX] + 4 * lane * about[log.INDEX_WIDTH], about[log.INDEX_WIDTH], np.uint32
            )
            start = array_at(about[log.STARTS], about[log.LANES], np.int64)[lane]
            data = array_at(about[log.DATA], about[log.DATA_SIZE], np.uint8)
            for frame in range(end - size // frame_size, end):
                at = side * stride + (item + 1) * size - (end - frame) * frame_size
                begin, length = start + index[frame], np.int64(index[frame + 1]) - index[frame]
                if length == frame_size:
                    copy(out, at, data, begin, length)
                    continue
                behind = (runs[item, 0, 2] - frame) * frame_size
                if side and runs[item, 0, 0] == number and 0 < behind <= size:
                    left[count, 0], left[count, 1], left[count, 2] = (
                        _COPY,
                        (item + 1) * size - behind,
                        frame_size,
                    )
                else:
                    left[count, 0], left[count, 1], left[count, 2] = number, begin, length
                left[count, 3] = at
                count += 1
    return count


def decode(
    logs: Sequence[FrameLog], table: np.ndarray, runs: np.ndarray, out: np.ndarray, size: int, stride: int
) -> None:
    """Write those of `runs` that lie in packed logs. `reader.Reader.read` explains the arguments."""
    depth = size // int((table[:, log.HEIGHT] * table[:, log.WIDTH]).min())
    left = np.empty((runs.shape[0] * runs.shape[1] * depth, 4), np.int64)
    target, decompress = out.data, _contexts.decompressor.decompress
    try:
        for number, begin, length, at in left[: _copy_raw(table, runs, out, size, stride, left)].tolist():
            if number == _COPY:
                target[at : at + length] = target[begin : begin + length]
            else:
                source = logs[number]
                record = source.data.data[begin : begin + length]
                frame = decompress(record[1:])
                if record[0] == filters.NONE:
                    target[at : at + len(frame)] = frame
                else:
                    filters.undo(
                        record[0], np.frombuffer(frame, np.uint8), source.width, out[at : at + len(frame)]
                    )
    except zstandard.ZstdError as error:
        raise ValueError(f"A stored frame is damaged: {error}.") from error
