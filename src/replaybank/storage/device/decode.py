"""Decoding runs of tiled frames: a plan of a few integers from the host, and torch operations for the rest.

Every shape is known on the host, so nothing waits for the device. The changes that a batch needs are numbered
in order, and the highest number at a place wins, so the result does not depend on which thread comes first.
"""

import numpy as np
import torch as th

from replaybank.codec.machine import array_at, kernel
from replaybank.codec.tiles.format import BACK_SHIFT, BLANK, MAX_BACK, OFFSET_MASK, SIDE, block_origins
from replaybank.storage.device.log_copy import BASE, BLOCKS, LANES, TILES, block_bits
from replaybank.storage.device.pool import ROW
from replaybank.storage.device.transfer import upload
from replaybank.storage.layout import Layout
from replaybank.storage.scaling import values_of

# A log's row in the table: the address of its index on the host, the index's width, the bytes of a change,
# and then the address in the pool of each part.
INDEX, INDEX_WIDTH, STEP, PARTS = range(4)
_NEVER = 1 << 62


@kernel
def _plan(table: np.ndarray, runs: np.ndarray, plan: np.ndarray) -> None:
    """Fill in six numbers for each frame, side after side. `Decoder.draw` names them."""
    items, sides, depth, total = runs.shape[0], runs.shape[1], plan.shape[2], 0
    for run in range(sides * items):
        found = runs[run % items, run // items]
        about, lane, first = table[found[0]], found[1], found[2] - depth
        index = array_at(about[INDEX] + 4 * lane * about[INDEX_WIDTH], about[INDEX_WIDTH], np.uint32)
        skipped = 0  # the lane's changes before the run's key frame, less those of earlier runs
        for frame in range(depth):
            entry = np.int64(index[first + frame + 1])
            key = (index[first + frame - ((entry >> BACK_SHIFT) & MAX_BACK)] & OFFSET_MASK) // about[STEP]
            if frame == 0:
                skipped = key - total
            total = (entry & OFFSET_MASK) // about[STEP] - skipped
            numbers = plan[:, run, frame, 0]
            numbers[0], numbers[1] = total, about[PARTS + LANES + lane] + skipped
            if entry & BLANK:  # drawn from the zeros with which the pool begins
                numbers[2] = _NEVER
            else:
                numbers[2], numbers[3] = key - skipped, about[PARTS + BASE]
                numbers[4], numbers[5] = about[PARTS + BLOCKS] // ROW, about[PARTS + TILES] // ROW


def _byte_order(layout: Layout, height: int, width: int) -> np.ndarray:
    """For each byte of an observation, where it lies among the tiles of the observation's blocks."""
    origins, half = block_origins(height, width), SIDE // 2
    block = np.arange(SIDE)[:, None] * width + np.arange(SIDE)
    drawn = (origins[:, None] + block.reshape(2, half, 2, half).swapaxes(1, 2).ravel()).ravel()
    frame = np.empty(height * width, np.int64)
    frame[drawn] = np.arange(len(drawn))  # blocks that overlap agree, so either will do
    stack = np.arange(layout.depth)[:, None] * len(drawn) + frame
    if layout.last_axis:
        stack = stack.reshape(layout.depth, -1, layout.unit).swapaxes(0, 1)
    return stack.ravel()


class Decoder:
    """For the logs of one layout and frame size."""

    def __init__(self, layout: Layout, height: int, width: int, device: th.device) -> None:
        self._depth, self._places = layout.depth, th.arange(len(block_origins(height, width)), device=device)
        order = _byte_order(layout, height, width)
        words = order[::4] // 4
        by_words = np.array_equal((4 * words[:, None] + np.arange(4)).ravel(), order)
        self._unit = th.int32 if by_words else th.uint8
        self._order = upload((words if by_words else order).astype(np.int32), device)
        self._values = upload(values_of(layout.scale, layout.itemsize), device) if layout.scale else None
        self.nbytes = (
            self._order.nbytes + self._places.nbytes + (256 * layout.itemsize if layout.scale else 0)
        )

    def draw(self, words: th.Tensor, table: np.ndarray, runs: np.ndarray) -> th.Tensor:
        """The observations that `runs`, from `Lookup.locate`, stand for: (sides, items, bytes)."""
        plan = np.zeros((6, runs.shape[1] * len(runs), self._depth, 1), np.int64)
        _plan(table, runs, plan)
        total, places = int(plan[0, -1, -1, 0]), len(self._places)
        bits = block_bits(places)
        # A frame's own changes end before number `end`, and change `n` is at `words[n + shift]`. Only those
        # from `since` on, its key frame's first, count for it. The last three are addresses in the pool.
        end, shift, since, base, blocks, tiles = upload(plan, words.device)

        numbers = th.arange(total, device=words.device)
        frames = th.searchsorted(end.view(-1), numbers, right=True)
        changes = words.index_select(0, shift.view(-1).index_select(0, frames).add_(numbers))
        cells = th.add((changes >> bits) & ((1 << (32 - bits)) - 1), frames, alpha=places)
        kind = th.int32 if total < 1 << 31 else th.int64  # MPS has long had no 64-bit maximum
        latest = th.full((end.numel() * places,), -1, dtype=kind, device=words.device)
        latest.scatter_reduce_(0, cells, numbers.to(kind), "amax")
        latest = latest.view(-1, self._depth, places).cummax(1).values  # a change lasts into later frames

        sources = th.where(latest >= since, latest + shift, base + self._places)
        grids = words.index_select(0, sources.view(-1)).view_as(sources) & ((1 << bits) - 1)
        rows = words.view(-1, ROW)
        tile_ids = rows.index_select(0, (grids + blocks).view(-1)).view(-1, self._depth, places * ROW)
        pixels = rows.index_select(0, (tile_ids + tiles).view(-1)).view(len(end), -1)
        observations = pixels.view(self._unit).index_select(1, self._order)
        if self._values is not None:
            observations = self._values.index_select(0, observations.view(th.uint8).view(-1).int())
        return observations.view(th.uint8).view(runs.shape[1], len(runs), -1)
