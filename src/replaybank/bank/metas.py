"""The `meta` of episodes, as JSON text under the number of each one's last transition."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaybank import _saved
from replaybank.storage.piece import Piece

MAX_BYTES = 64 << 10
_BLOCK_ENTRIES, _BLOCK_BYTES = 512, 128 << 10
Entries = Sequence[tuple[int, bytes]]


def encoded(meta: Any) -> bytes:
    try:
        text = json.dumps(meta, allow_nan=False, separators=(",", ":"), ensure_ascii=False).encode()
        is_exact = isinstance(meta, dict) and (len(text) > MAX_BYTES or json.loads(text) == meta)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"meta must hold only JSON values: {error}.") from error
    if not is_exact:
        raise ValueError("meta must be a dict of JSON values, with text for every key, and lists for tuples.")
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"meta takes {len(text):,} bytes as JSON, over {MAX_BYTES:,}. Keep arrays in fields."
        )
    return text


def decoded(text: bytes) -> dict[str, Any]:
    try:
        meta = json.loads(text)
    except (ValueError, RecursionError):
        meta = None
    _saved.expect(type(meta) is dict and len(text) <= MAX_BYTES, "an episode's meta is not valid")
    return meta


class Block(NamedTuple):
    """It never changes, so a bank on disk writes it once."""

    numbers: np.ndarray
    ends: np.ndarray
    text: np.ndarray
    piece: Piece

    @classmethod
    def of(cls, entries: Entries) -> "Block":
        numbers, texts = np.array([number for number, _ in entries], np.int64), [text for _, text in entries]
        ends, text = (
            np.cumsum(list(map(len, texts)), dtype=np.int64),
            np.frombuffer(b"".join(texts), np.uint8),
        )
        return cls(numbers, ends, text, Piece(lambda: {"numbers": numbers, "ends": ends, "text": text}, {}))

    @classmethod
    def restored(cls, saved: Any, count: int) -> "Block":
        state = saved.contents() if isinstance(saved, Piece) else saved
        numbers, text = (
            _saved.array(state, "numbers", np.int64, None),
            _saved.array(state, "text", np.uint8, None),
        )
        ends = _saved.array(state, "ends", np.int64, len(numbers))
        rising = len(numbers) and (np.diff(numbers, prepend=-1, append=count) > 0).all()
        joined = rising and (np.diff(ends, prepend=0) > 0).all() and ends[-1] == len(text)
        _saved.expect(joined, "its list of metas is not valid")
        return cls(numbers, ends, text, saved if isinstance(saved, Piece) else Piece(lambda: state, {}))

    def entries(self, start: int = 0, stop: int | None = None) -> list[tuple[int, bytes]]:
        return [
            (self.numbers.item(at), self.text[self.ends[at - 1] if at else 0 : self.ends[at]].tobytes())
            for at in range(len(self.numbers))[start:stop]
        ]


class Metas:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.blocks: tuple[Block, ...] = ()

    def add(self, entries: Entries, oldest: int) -> None:
        """Also let go of the blocks from before `oldest`. A repeat does nothing."""
        blocks = [block for block in self.blocks if block.numbers[-1] >= oldest]
        if entries and not (blocks and blocks[-1].numbers[-1] >= entries[0][0]):
            new = Block.of(entries)
            # Small blocks merge with any before them that is no larger, so each entry is copied a few times.
            while (
                blocks
                and len(blocks[-1].numbers) <= len(new.numbers) < _BLOCK_ENTRIES
                and len(new.text) < _BLOCK_BYTES
            ):
                new = Block.of(blocks.pop().entries() + new.entries())
            blocks.append(new)
        self.blocks = tuple(blocks)

    def of(self, numbers: np.ndarray) -> list[tuple[int, bytes]]:
        """For those of these transitions that have a meta: its position among them, and its text."""
        found = []
        if self.blocks and len(numbers):
            order = numbers.argsort()
            rising = numbers[order]
            for block in self.blocks[
                bisect_left(self.blocks, rising[0], key=lambda each: each.numbers[-1]) :
            ]:
                if block.numbers[0] > rising[-1]:
                    break
                places = np.minimum(rising.searchsorted(block.numbers), len(rising) - 1)
                for at in np.flatnonzero(rising[places] == block.numbers).tolist():
                    found.append((order.item(places[at]), block.entries(at, at + 1)[0][1]))
        return sorted(found)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for block in self.blocks for array in block[:3])

    def state(self) -> list[Piece]:
        return [block.piece for block in self.blocks]

    def restore(self, saved: list[Any], count: int) -> None:
        self.blocks = tuple(Block.restored(each, count) for each in saved)
