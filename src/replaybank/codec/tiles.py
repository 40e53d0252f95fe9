"""The log for frames that are built from recurring tiles, as 2D games draw them."""

from typing import cast

import numpy as np

from replaybank import _core, _saved
from replaybank._core import (
    BACK_SHIFT,
    MAX_BACK,
    NARROW_BITS,
    OFFSET_MASK,
    TILE_BYTES,
    WIDE_BITS,
    gather,
)
from replaybank.codec.lanes import LaneLog
from replaybank.codec.log import BYTES, SPARE, Pixels, extended, resized
from replaybank.codec.tile_ids import (
    Widths,
    block_origins,
    can_tile,
    pack_blocks,
    pack_changes,
    unpack_blocks,
    unpack_changes,
)

# Stopping to grow takes as long as ten adds. So a young log gets room for so many more frames like those that
# it has, and at least so much for changes and for entries. At each stop, every part grows that has used half
# of its spare room.
_FRAMES_AHEAD = 192
_LEAST_BYTES = 4096
_LEAST_ENTRIES = 512


def _spare(used: int, frames: int, least: int) -> int:
    return max(used // SPARE, used * _FRAMES_AHEAD // max(frames, _FRAMES_AHEAD), least)


def _grown(entries: np.ndarray, used: int, frames: int, room: int, bits: int) -> np.ndarray:
    """A dictionary with room for so many more entries."""
    spare = _spare(used, frames, max(room, _LEAST_ENTRIES))
    if len(entries) < min(used + room + spare // 2, 1 << bits):
        return extended(entries, min(used + room + spare, 1 << bits))
    return entries


def _renumber(length: int, *uses: np.ndarray) -> np.ndarray:
    """Close the gaps between the ids in `uses`, in place, and give a mask of the ids that remain."""
    kept = np.zeros(length, bool)
    kept[0] = True
    for ids in uses:
        kept[ids] = True
    numbers = (np.cumsum(kept) - 1).astype(np.uint32)
    for ids in uses:
        ids[...] = numbers[ids]
    return kept


class TileLog(LaneLog):
    """It is full when its ids or a lane's offsets run out. See `cpp/codec/tiles/format.h`."""

    NAME = "tiles"
    OFFSET_MASK = OFFSET_MASK
    SEGMENT_BYTES = 32 << 20  # tiles recur over hours of play, and each log needs its own copy

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self.origins = block_origins(height, width)
        self.widths = Widths.fitting(len(self.origins))
        self.tiles = np.zeros((1, TILE_BYTES), np.uint8)
        self.blocks = np.zeros((1, NARROW_BITS // 2), np.uint8)
        self.base = np.zeros(len(self.origins), np.uint32)
        self.usage = _core.TileUsage(1, 1, False)

    suits = staticmethod(can_tile)

    def cost(self, bytes_per_frame: float) -> float:
        if self.pixels.is_wide:  # Few of its tiles recur, and each also takes room in a hash table.
            return 1.6 * bytes_per_frame
        return bytes_per_frame + (self.frame_size / 256 if self.pixels.size == 3 else 0)

    def _new_view(self) -> _core.LogView:
        return _core.tile_view(self)

    def _new_encoder(self) -> _core.Encoder:
        return _core.TileEncoder()

    def merge(self, source: "TileLog", lanes: np.ndarray, frames: np.ndarray) -> bool:
        merge = _core.TileMerge(source.view, lanes, frames)
        while not self.encoder.merge(merge):
            left = len(frames) - merge.done
            self._widen_index(np.zeros(left, np.int64))
            coming = int(left / int(source.counts.sum()) * len(source.data))
            if not self._grow(np.zeros(1, np.int64), coming):
                return False
            self.encoder.attach(self)
        return True

    def _grow(self, waiting: np.ndarray, coming: int = 0) -> bool:
        """Make room for the next frame, and in the lanes for those `waiting` and for so many bytes `coming`.

        False if it is full.
        """
        places = len(self.origins)
        tiles = self.usage.tiles
        blocks = self.usage.blocks
        if tiles + 4 * places > 1 << self.widths.tile_bits:
            widths = self.widths._replace(tile_bits=WIDE_BITS)
            if tiles + 4 * places > 1 << WIDE_BITS:
                return False
            self._move(widths=widths, blocks=pack_blocks(unpack_blocks(self.blocks, self.widths), widths))
        if blocks + places > 1 << self.widths.block_bits and not self._widen_changes():
            return False
        used = self.offsets(self.counts)
        record = places * self.widths.change_size + 1
        if (most := used.item(used.argmax())) + record > OFFSET_MASK:
            return False
        self._widen_index(waiting)
        held = sum(self.counts.tolist())
        frames = np.bincount(waiting, minlength=len(used))
        spare = _spare(most, held, _LEAST_BYTES // len(used)) + coming
        ends = self.starts[:-1] + used + frames * record + spare // 2
        if np.count_nonzero(ends > self.starts[1:]):  # this copies every lane
            starts = np.concatenate([[0], np.cumsum(used + spare + (np.maximum(frames, 1) + 1) * record)])
            data = np.zeros(starts[-1] + self.PADDING, np.uint8)
            gather(data, starts, *self._pieces(np.zeros_like(used)))
            self._move(starts=starts, data=data)
        self._move(
            tiles=_grown(self.tiles, tiles, held, 4 * places, self.widths.tile_bits),
            blocks=_grown(self.blocks, blocks, held, places, self.widths.block_bits),
        )
        return True

    def _widen_changes(self) -> bool:
        """Give every change a fourth byte, unless starting new dictionaries would cost less."""
        widths = Widths.fitting(len(self.origins), 4, self.widths.tile_bits)
        used = self.offsets(self.counts)
        if widths == self.widths or 3 * used.sum() > self.payload or 2 * used.max() > OFFSET_MASK:
            return False
        starts = self._tight_starts()
        data = np.empty(used.sum(), np.uint8)
        gather(data, starts, *self._pieces(np.zeros_like(used)))
        data = resized(
            pack_changes(*unpack_changes(data, self.widths), widths), len(data) // 3 * 4 + self.PADDING
        )
        index = self.index + (self.index & OFFSET_MASK) // 3
        self._move(widths=widths, starts=starts // 3 * 4, data=data, index=index)
        return True

    def memory(self) -> dict[str, int]:
        return super().memory() | {
            "frames": self.data.nbytes,
            "tile dictionary": self.tiles.nbytes + self.blocks.nbytes + self.base.nbytes,
        }

    @property
    def size(self) -> int:
        return self.data.size + self.tiles.size + self.blocks.size

    @property
    def payload(self) -> int:
        return super().payload + TILE_BYTES * self.usage.tiles + self.blocks.shape[1] * self.usage.blocks

    def _entry_points(self, frames: np.ndarray) -> np.ndarray:
        entries = self.index[np.arange(len(frames)), np.minimum(frames + 1, self.counts)]
        return frames - ((entries >> BACK_SHIFT) & MAX_BACK)

    def _adopt(self, widths: Widths, base: np.ndarray, tiles: np.ndarray, blocks: np.ndarray) -> None:
        self._move(
            widths=widths,
            base=base,
            tiles=tiles,
            blocks=blocks,
            usage=_core.TileUsage(len(tiles), len(blocks), True),
        )

    def closed(self, first: np.ndarray | None = None) -> tuple["TileLog", np.ndarray]:
        result, lost = super().closed(first)
        widths = self.widths
        base = self.base.copy()
        tiles = self.tiles[: self.usage.tiles]
        blocks = self.blocks[: self.usage.blocks]
        if first is None:
            result._adopt(widths, base, tiles.copy(), blocks.copy())
            return result, lost
        block_ids, places = unpack_changes(result.data[: -self.PADDING], widths)
        tile_ids = unpack_blocks(blocks[_renumber(len(blocks), base, block_ids)], widths)
        result.data[: -self.PADDING] = pack_changes(block_ids, places, widths)
        tiles = tiles[_renumber(len(tiles), tile_ids)]
        result._adopt(widths, base, tiles, pack_blocks(tile_ids, widths))
        return result, lost

    def has_hidden_frames(self) -> bool:
        """Only the base grid can be one, since `closed` drops the tiles that no frame uses."""
        is_drawn_key = self.index[:, 1:][self._written()] >> BACK_SHIFT == 0
        return bool(self.base.any() and not (is_drawn_key & (self._sizes() == 0)).any())

    def state(self) -> _saved.State:
        arrays = {
            "tiles": self.tiles,
            "blocks": self.blocks.view(np.uint16),
            "base": self.base.astype(np.uint16),
        }
        return super().state() | arrays | self.widths._asdict()

    def _saved_widths(self, state: _saved.State) -> Widths:
        if "change_size" not in state:  # before version 4
            return self.widths._replace(block_bits=NARROW_BITS)
        size = _saved.integer(state, "change_size", 3, 4)
        tile_bits = _saved.field(state, "tile_bits", int)
        _saved.expect(tile_bits in (NARROW_BITS, WIDE_BITS), f"a tile id cannot have {tile_bits} bits")
        return Widths(size, _saved.integer(state, "block_bits", NARROW_BITS, WIDE_BITS), tile_bits)

    def _check(self, state: _saved.State) -> None:
        super()._check(state)
        widths = self._saved_widths(state)
        base = _saved.array(state, "base", np.uint16, len(self.origins)).astype(np.uint32)
        tiles = _saved.array(state, "tiles", np.uint8, None, TILE_BYTES, written=False)
        blocks = _saved.array(state, "blocks", np.uint16, None, widths.tile_bits // 4, written=False).view(
            np.uint8
        )
        sized = 0 < len(tiles) <= 1 << widths.tile_bits and 0 < len(blocks) <= 1 << widths.block_bits
        _saved.expect(sized, "a dictionary has no valid size")
        self._adopt(widths, base, tiles, blocks)
        fault = cast(_core.TileView, self.view).fault(self.counts)
        _saved.expect(not fault, fault)
