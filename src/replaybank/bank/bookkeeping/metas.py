"""The `meta` of episodes, as JSON text under the number of each one's last transition."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from math import isfinite
from typing import Any, NamedTuple, NoReturn

import numpy as np

from replaybank import _saved
from replaybank.storage.piece import Piece

MAX_BYTES = 64 << 10
_BLOCK_ENTRIES = 512
_BLOCK_BYTES = 128 << 10
Entries = Sequence[tuple[int, bytes]]
_NUMBER_TYPES = {"b": bool, "i": int, "u": int, "f": float}  # by the kind of a dtype


def _python_number(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and not value.ndim and value.dtype.kind in _NUMBER_TYPES:
        return _NUMBER_TYPES[value.dtype.kind](value)
    raise TypeError(f"it has a value of the type {type(value).__name__}")


def as_json(value: Any) -> Any:
    """A file's attributes as JSON values. One that JSON lacks, such as NaN, becomes text."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return (
        value
        if isinstance(value, str | int | None) or (isinstance(value, float) and isfinite(value))
        else str(value)
    )


def encoded(meta: Any) -> bytes:
    try:
        text = json.dumps(
            meta, allow_nan=False, separators=(",", ":"), ensure_ascii=False, default=_python_number
        ).encode()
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


def _refuse_change(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "An episode's meta is read-only, since the bank would not see a change. Give it to add_episode, or "
        "keep labels that change in a field, with Bank.update. copy.deepcopy(episode.meta) can be changed."
    )


class _ReadOnlyDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(value: Any) -> Any:
    """The same JSON value, in dicts and lists that refuse changes. Their copies and pickles are ordinary."""
    if isinstance(value, dict):
        return _ReadOnlyDict(zip(value, map(read_only, value.values()), strict=True))
    return _ReadOnlyList(map(read_only, value)) if isinstance(value, list) else value


class MetaBlock(NamedTuple):
    """It never changes, so a bank on disk writes it once."""

    numbers: np.ndarray
    ends: np.ndarray
    text: np.ndarray
    piece: Piece

    @classmethod
    def of(cls, entries: Entries) -> "MetaBlock":
        numbers = np.array([number for number, _ in entries], np.int64)
        texts = [text for _, text in entries]
        ends = np.cumsum(list(map(len, texts)), dtype=np.int64)
        text = np.frombuffer(b"".join(texts), np.uint8)
        return cls(numbers, ends, text, Piece(lambda: {"numbers": numbers, "ends": ends, "text": text}, {}))

    @classmethod
    def restored(cls, saved: Any, count: int) -> "MetaBlock":
        state = saved.contents() if isinstance(saved, Piece) else saved
        numbers = _saved.array(state, "numbers", np.int64, None)
        text = _saved.array(state, "text", np.uint8, None)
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


def _last_number(block: MetaBlock) -> int:
    return block.numbers.item(-1)


class Metas:
    __slots__ = ("blocks",)

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.blocks: list[MetaBlock] = []

    def add(self, entries: Entries, oldest: int) -> None:
        """Also let go of the blocks from before `oldest`. A repeat does nothing."""
        blocks = self.blocks
        while blocks and _last_number(blocks[0]) < oldest:
            del blocks[0]
        if not entries or (blocks and _last_number(blocks[-1]) >= entries[0][0]):
            return
        new = MetaBlock.of(entries)
        kept = len(blocks)
        # Small blocks merge with any before them that is no larger, so each entry is copied a few times.
        while (
            kept
            and len(blocks[kept - 1].numbers) <= len(new.numbers) < _BLOCK_ENTRIES
            and len(new.text) < _BLOCK_BYTES
        ):
            kept -= 1
            new = MetaBlock.of(blocks[kept].entries() + new.entries())
        blocks[kept:] = [new]

    def of(self, numbers: np.ndarray) -> list[tuple[int, bytes]]:
        """For those of these transitions that have a meta: its position among them, and its text."""
        found = []
        if self.blocks and len(numbers):
            order = numbers.argsort()
            rising = numbers[order]
            for number in range(bisect_left(self.blocks, rising[0], key=_last_number), len(self.blocks)):
                block = self.blocks[number]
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
        """A reader calls this after each flush. It keeps the blocks that it has already checked."""
        known = {id(block.piece): block for block in self.blocks}
        self.blocks = [known.get(id(each)) or MetaBlock.restored(each, count) for each in saved]
