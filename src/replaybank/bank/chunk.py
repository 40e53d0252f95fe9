"""`Chunk`: steps that move to a bank still compressed. docs/internals.md specifies its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from replaybank import _saved
from replaybank._arguments import whole_number
from replaybank.bank.bookkeeping import metas
from replaybank.disk import snapshot
from replaybank.sampling.chain import CUT, DONE, FIRST, NO_FINAL
from replaybank.sampling.priorities import HIGHEST
from replaybank.schema.schema import MAX_ENVS, Schema
from replaybank.storage import segments
from replaybank.storage.base import Geometry
from replaybank.storage.observations import MAX_BYTES
from replaybank.storage.piece import Piece
from replaybank.storage.segments import Segments

_KIND = "chunk"
_VERSION = 5
_MAX_BYTES = 1 << 30
_MAX_HEADER = 4 << 20
_DTYPES = {dtype.str: dtype for dtype in map(np.dtype, "?bBhHiIqQefd")}


def spaces_digest(schema: Schema) -> str:
    """It is the same for two banks if their spaces, fields and shapes of rewards are."""
    state = schema.state()
    fields = sorted(state["fields"], key=lambda each: each["name"])
    parts = [state["observation_space"], state["action_space"], fields]
    if schema.reward_shape:
        parts.append(list(schema.reward_shape))
    return snapshot.pack({"spaces": parts}).checksum


def describe(schema: Schema) -> str:
    rewards = f"rewards of shape {schema.reward_shape}, " if schema.reward_shape else ""
    text = (
        f"{rewards}observations {schema.observation_space}, actions {schema.action_space}, fields "
        f"{dict(schema.fields)}"
    )
    return " ".join(text.split())[:500]


class ChunkContents(NamedTuple):
    """What a chunk holds. The arrays have an entry for each transition, numbered from 0."""

    recorder: str
    number: int  # among that recorder's chunks
    n_envs: int
    digest: str
    spaces: str  # in words, for errors
    streams: np.ndarray  # the environment, or `n_envs` for a whole episode
    flags: np.ndarray
    observations: list[Segments | list[np.ndarray]]  # for each array: compressed, or both sides as they are
    columns: list[np.ndarray]  # the reward, the action, and the fields in the order of their names
    priorities: np.ndarray | None  # NaN stands for none
    cuts: np.ndarray  # the environments whose episodes ended with the recorder's chunk before
    metas: metas.Entries
    # The rewards of last steps that were left out, for each transition and each of `cuts`. None is zeros.
    final_rewards: np.ndarray | None
    cut_rewards: np.ndarray | None
    discounts: np.ndarray | None  # None if the recorder has never been given one

    def state(self) -> _saved.State:
        observations = [
            {
                "shape": list(each.geometry.shape),
                "dtype": each.geometry.dtype.str,
                "segments": [x.piece for x in each.each],
            }
            if isinstance(each, Segments)
            else {"sides": each}
            for each in self.observations
        ]
        own = {
            "observations": observations,
            "metas": metas.MetaBlock.of(self.metas).piece if self.metas else None,
        }
        saved = {"marks" if name == "flags" else name: each for name, each in self._asdict().items()}
        return {"kind": _KIND, "version": _VERSION} | saved | own


def _observations(state: _saved.State, n_envs: int, steps: int) -> Segments | list[np.ndarray]:
    if not isinstance(state, dict) or "sides" in state:
        sides = _columns(_saved.field(state, "sides", list), steps)
        alike = len(sides) == 2 and (sides[0].shape, sides[0].dtype) == (sides[1].shape, sides[1].dtype)
        _saved.expect(alike, "its observations and next observations differ in form")
        return sides
    shape = _saved.field(state, "shape", list)
    dtype = _DTYPES.get(_saved.field(state, "dtype", str))
    _saved.expect(
        0 < len(shape) <= 16 and all(type(n) is int and n > 0 for n in shape), "a shape is not valid"
    )
    _saved.expect(dtype, "its observations are not numbers")
    assert dtype is not None
    _saved.expect(
        prod(shape) * dtype.itemsize <= MAX_BYTES, f"it claims observations of over {MAX_BYTES:,} bytes"
    )
    found = segments.restored(state, Geometry(steps, n_envs, tuple(shape), dtype), 0, steps)
    for segment in found.each:
        for track in segment.read(found.geometry).tracks:
            track.log.check_fully()
    return found


def _columns(arrays: list[Any], steps: int) -> list[np.ndarray]:
    sound = all(type(each) is np.ndarray and each.shape[:1] == (steps,) for each in arrays)
    _saved.expect(sound, "an array does not have an entry for each step")
    return list(map(_saved.usable, arrays))


def _numbers(state: _saved.State, name: str, length: int | None, most: int) -> np.ndarray:
    dtype = _saved.field(state, name, np.ndarray).dtype
    array = _saved.array(state, name, dtype if dtype.kind == "u" else np.uint32, length)
    _saved.expect(array.max(initial=0) <= most, f"{name!r} names an environment that does not exist")
    return array


def _rewards(state: _saved.State, name: str, length: int) -> np.ndarray | None:
    """The bank checks the shape of each."""
    if state.get(name) is None:
        return None
    return _saved.array(state, name, np.float32, length, *_saved.field(state, name, np.ndarray).shape[1:])


def _checked(state: _saved.State) -> ChunkContents:
    n_envs = _saved.integer(state, "n_envs", 1, MAX_ENVS)
    flags = _saved.array(state, "marks", np.uint8, None)
    steps = len(flags)
    priorities = None
    others = np.where(flags & DONE, flags & ~np.uint8(NO_FINAL), flags)
    _saved.expect(others.max(initial=0) <= FIRST | DONE | CUT, "a mark is not valid")
    if state.get("priorities") is not None:
        priorities = _saved.array(state, "priorities", np.float64, steps)
        _saved.expect(not ((priorities < 0) | (priorities > HIGHEST)).any(), "a priority is out of range")
    entries = [] if state.get("metas") is None else metas.MetaBlock.restored(state["metas"], steps).entries()
    for _, text in entries:
        metas.decoded(text)
    texts = [_saved.field(state, name, str) for name in ("recorder", "digest", "spaces")]
    _saved.expect(max(map(len, texts)) <= 500, "a name is too long")
    cuts = _numbers(state, "cuts", None, n_envs - 1)
    if (discounts := _rewards(state, "discounts", steps)) is not None:
        _saved.expect(((discounts >= 0) & (discounts <= 1)).all(), "a discount is out of range")
    return ChunkContents(
        texts[0],
        _saved.integer(state, "number", 0, 1 << 61),
        n_envs,
        texts[1],
        texts[2],
        _numbers(state, "streams", steps, n_envs),
        flags,
        [_observations(each, n_envs, steps) for each in _saved.field(state, "observations", list)],
        _columns(_saved.field(state, "columns", list), steps),
        priorities,
        cuts,
        entries,
        _rewards(state, "final_rewards", steps),
        _rewards(state, "cut_rewards", len(cuts)),
        discounts,
    )


def _arrays(node: Any) -> Iterator[np.ndarray]:
    node = node.contents() if isinstance(node, Piece) else node
    if isinstance(node, np.ndarray):
        yield node
    elif isinstance(node, dict | list):
        for each in node.values() if isinstance(node, dict) else node:
            yield from _arrays(each)


class Chunk:
    """Steps that a `Recorder` has compressed, for `Bank.add_chunk`. `len(chunk)` is their number.

    It never changes, and can be pickled. Get one from `Recorder.take` or `Chunk.from_bytes`.

    Example::

        recorder = bank.recorder()
        recorder.add(env.reset()[0], 0, 1.0, env.step(0)[0], False, False, value=0.0)
        bank.add_chunk(Chunk.from_bytes(recorder.take().to_bytes()))
    """

    _contents: ChunkContents

    @classmethod
    def _of(cls, contents: ChunkContents) -> Chunk:
        chunk = cls()
        chunk._contents = contents
        return chunk

    def __len__(self) -> int:
        return len(self._contents.flags)

    def __repr__(self) -> str:
        return f"<Chunk of {len(self):,} steps>"

    @property
    def nbytes(self) -> int:
        """The bytes of its data. `to_bytes` adds a header of a few thousand."""
        return sum(array.nbytes for array in _arrays(self._contents.state()))

    def to_bytes(self) -> bytes:
        """Pack it, with a checksum, for a socket or a file.

        :returns: what `from_bytes` takes, in this release or any later one
        """
        return snapshot.to_bytes(self._contents.state())

    @staticmethod
    def from_bytes(data: bytes, *, max_bytes: int = _MAX_BYTES) -> Chunk:
        """Unpack a chunk, and check all of it. No code in the data is run.

        :param data: what `to_bytes` gave
        :param max_bytes: refuse more data than this; 1 GiB by default
        :returns: the chunk, which does not refer to `data`
        :raises ValueError: if the data is too large, cut off, damaged, no chunk, or from a newer release
        """
        view = memoryview(data).cast("B")
        if len(view) > whole_number("max_bytes", max_bytes, 0, 1 << 62):
            raise ValueError(
                f"The chunk has {len(view):,} bytes, over {max_bytes:,}. Call take() more often, or raise "
                f"max_bytes."
            )
        try:
            _saved.expect(int.from_bytes(view[:8], "little") <= _MAX_HEADER, "its header is too large")
            state, _ = snapshot.parse(np.array(view, np.uint8))
            is_chunk = isinstance(state, dict) and state.get("kind") == _KIND
            if is_chunk and (version := _saved.integer(state, "version", 1, 1 << 31)) <= _VERSION:
                return Chunk._of(_checked(state))
        except ValueError as error:
            raise ValueError(f"This is not a whole chunk. {error} Send all that to_bytes gave.") from error
        if not is_chunk:
            raise ValueError("This is a snapshot, and not a chunk. replaybank.load opens it.")
        raise ValueError(
            f"This chunk has format version {version}, from a newer replaybank, and this one reads up to "
            f"version {_VERSION}. Upgrade replaybank where the chunks are taken in."
        )

    def __getstate__(self) -> bytes:
        return self.to_bytes()

    def __setstate__(self, data: bytes) -> None:
        self._contents = Chunk.from_bytes(data, max_bytes=len(data))._contents
