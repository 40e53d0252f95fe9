"""The log for frames that are built from recurring tiles, as 2D games draw them."""

import numpy as np

from replaybank import _saved
from replaybank.codec import tile_decode, tile_encode, tile_format
from replaybank.codec.lanes import LaneLog
from replaybank.codec.log import BYTES, Pixels, gather, resized, roomy
from replaybank.codec.table import Request
from replaybank.codec.tile_encode import BLOCKS_USED, TILES_USED
from replaybank.codec.tile_format import BACK_SHIFT, BLANK, MAX_BACK, MAX_IDS


class _Writer:
    """What only an open log needs: the hash tables, and each lane's latest frame."""

    def __init__(self, lanes: int, frame_size: int, places: int) -> None:
        self.tile_table = self.block_table = np.zeros(0, np.uint16)
        self.last_frames = np.zeros((lanes, frame_size), np.uint8)
        self.grids = np.zeros((lanes, places), np.uint16)
        self.replay = np.full(lanes, tile_encode.NO_KEY_YET)


def _grown(words: np.ndarray, table: np.ndarray, used: int, room: int) -> tuple[np.ndarray, np.ndarray]:
    """A dictionary with room for more entries, and a hash table for it that stays under 80% full."""
    if len(words) < min(used + room, MAX_IDS):
        words = resized(words, min(roomy(used) + 2 * room, MAX_IDS))
    if 4 * len(table) < 5 * len(words):
        table = np.zeros(1 << (5 * len(words) // 4).bit_length(), np.uint16)
        tile_encode.fill_table(words, used, table)
    return words, table


def _renumber(length: int, *uses: np.ndarray) -> np.ndarray:
    """Close the gaps between the ids in `uses`, in place, and give a mask of the ids that remain."""
    kept = np.zeros(length, bool)
    kept[0] = True
    for ids in uses:
        kept[ids] = True
    numbers = (np.cumsum(kept) - 1).astype(np.uint16)
    for ids in uses:
        ids[...] = numbers[ids]
    return kept


class TileLog(LaneLog):
    """See `tile_format` for the records. The log is full when it has used up its 16-bit ids."""

    NAME = "tiles"
    OFFSET_MASK = tile_format.OFFSET_MASK

    def __init__(self, lanes: int, height: int, width: int, *, pixels: Pixels = BYTES) -> None:
        super().__init__(lanes, height, width, pixels=pixels)
        self.origins = tile_format.block_origins(height, width)
        self.tiles = np.zeros((1, 2), np.int64)
        self.blocks = np.zeros((1, 1), np.int64)
        self.base = np.zeros(len(self.origins), np.uint16)
        self.totals = np.array([1, 1, 0])
        self._writer: _Writer | None = None

    suits = staticmethod(tile_format.can_tile)

    def cost(self, bytes_per_frame: float) -> float:
        return bytes_per_frame

    def append(self, frames: np.ndarray, lanes: np.ndarray, count: int) -> bool:
        writer = self._writer
        if writer is None:
            writer = self._writer = _Writer(len(self.counts), self.height * self.width, len(self.origins))
        done = 0
        while True:
            done = tile_encode.encode(
                frames, lanes, done, count, self.width, self.origins,
                self.counts, self.starts, self.index, self.data, self.tiles, self.blocks, self.base,
                writer.tile_table, writer.block_table, self.totals,
                writer.last_frames, writer.grids, writer.replay,
            )  # fmt: skip
            if done in (count, tile_encode.FULL):
                return done == count
            self._grow(writer, np.bincount(lanes[done:count], minlength=len(self.counts)))

    def _grow(self, writer: _Writer, waiting: np.ndarray) -> None:
        """Make room for the frames `waiting` in each lane: all at once, since it copies every lane."""
        places, (tiles, blocks, _) = len(self.origins), self.totals.tolist()
        if (needed := int((self.counts + waiting).max()) + 1) > self.index.shape[1]:
            self._move(index=resized(self.index, roomy(needed) + 16, axis=1))
        used, record = self.offsets(self.counts), places * tile_format.change_size(places) + 1
        if (used + waiting * record > np.diff(self.starts)).any():
            sizes = used + int(used.max()) // 16 + (np.maximum(waiting, 1) + 1) * record
            starts = np.concatenate([[0], np.cumsum(sizes)])
            data = np.zeros(starts[-1] + self.PADDING, np.uint8)
            gather(data, starts, *self._pieces(np.zeros_like(used)))
            self._move(starts=starts, data=data)
        more_tiles, writer.tile_table = _grown(self.tiles, writer.tile_table, tiles, 4 * places)
        more_blocks, writer.block_table = _grown(self.blocks, writer.block_table, blocks, places)
        self._move(tiles=more_tiles, blocks=more_blocks)

    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.tiles.view(np.uint8), self.blocks, self.base, self.origins

    @staticmethod
    def decode(request: Request, frame_sizes: tuple[int, int]) -> None:
        places = frame_sizes[1] // 16 + tile_decode.GRID_STEP  # no shape of this size has more
        tile_decode.decode(*request, np.empty((3, places), np.uint16), np.empty(frame_sizes[1], np.uint8))

    def memory(self) -> dict[str, int]:
        writing = vars(self._writer).values() if self._writer else ()
        return super().memory() | {
            "tile dictionary": self.tiles.nbytes + self.blocks.nbytes + self.base.nbytes,
            "working memory": sum(array.nbytes for array in writing),
        }

    @property
    def payload(self) -> int:
        return super().payload + int(16 * self.totals[TILES_USED] + 8 * self.totals[BLOCKS_USED])

    def _changes(self) -> np.ndarray:
        """A closed log's changes, as a view with the fields `block` and `place`."""
        narrow = len(self.origins) <= tile_format.NARROW_PLACES
        return self.data[:-1].view([("block", "<u2"), ("place", "u1" if narrow else "<u2")])

    def _entry_points(self, frames: np.ndarray) -> np.ndarray:
        entries = self.index[np.arange(len(frames)), np.minimum(frames + 1, self.counts)]
        return frames - ((entries >> BACK_SHIFT) & MAX_BACK)

    def _adopt(self, tiles: np.ndarray, blocks: np.ndarray) -> None:
        self.tiles, self.blocks, self.totals = tiles, blocks, np.array([len(tiles), len(blocks), 1])

    def closed(self, first: np.ndarray | None = None) -> tuple["TileLog", np.ndarray]:
        result, lost = super().closed(first)
        result.base = self.base.copy()
        tiles, blocks = self.tiles[: self.totals[TILES_USED]], self.blocks[: self.totals[BLOCKS_USED]]
        if first is None:
            result._adopt(tiles.copy(), blocks.copy())
        else:
            blocks = blocks[_renumber(len(blocks), result.base, result._changes()["block"])]
            result._adopt(tiles[_renumber(len(tiles), blocks.view(np.uint16))], blocks)
        return result, lost

    def state(self) -> _saved.State:
        dictionaries = {"tiles": self.tiles.view(np.uint8), "blocks": self.blocks.view(np.uint16)}
        return super().state() | dictionaries | {"base": self.base}

    def _check(self, state: _saved.State) -> None:
        super()._check(state)
        self.base = _saved.array(state, "base", np.uint16, len(self.origins))
        tiles = _saved.array(state, "tiles", np.uint8, None, 16).view(np.int64)
        blocks = _saved.array(state, "blocks", np.uint16, None, 4).view(np.int64)
        _saved.expect(
            0 < len(tiles) <= MAX_IDS and 0 < len(blocks) <= MAX_IDS, "a dictionary has no valid size"
        )
        self._adopt(np.require(tiles, requirements="A"), np.require(blocks, requirements="A"))
        places, written, sizes = len(self.origins), self._written(), self._sizes()
        _saved.expect(not (sizes % tile_format.change_size(places)).any(), "a frame ends inside a change")
        _saved.expect(not sizes[self.index[:, 1:][written] >= BLANK].any(), "a blank frame has changes")
        back = (self.index[:, 1:] >> BACK_SHIFT) & MAX_BACK
        chained = (back[:, 1:] == 0) | (back[:, 1:] == back[:, :-1] + 1) | ~written[:, 1:]
        _saved.expect(not back[:, :1].any() and chained.all(), "a frame does not lead back to its key frame")
        changes = self._changes()
        _saved.expect(changes["place"].max(initial=0) < places, "a change lies outside its frame")
        highest = max(changes["block"].max(initial=0), self.base.max())
        _saved.expect(highest < len(self.blocks), "a frame refers to a block that does not exist")
        highest = self.blocks.view(np.uint16).max()
        _saved.expect(highest < len(self.tiles), "a block refers to a tile that does not exist")
