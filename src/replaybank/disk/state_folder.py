"""A state kept as a folder: a manifest, and pieces that are named by their checksums and never change.

So writing a state again writes only what is new. docs/internals.md specifies the format.
"""

import copy
import os
import re
import shutil
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaybank import _files, _saved
from replaybank._core import address_of
from replaybank.disk import snapshot
from replaybank.disk.mapping import map_file
from replaybank.disk.patches import INLINE_BYTES, PATCHED, PatchedArray, Write
from replaybank.storage.circular import SlotArray
from replaybank.storage.piece import Live, Piece

MANIFEST = "bank.manifest"
PIECE = re.compile(r"[0-9a-f]{64}\.piece")
_PIECE = "$piece"
_CHUNKS = "$chunks"
_MIN_CHUNK_BYTES = 16 << 10
_MIN_CHUNKS = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)
_CUT_BELOW = np.uint64(1 << 48)  # so the hash cuts at one word in 65,536
Place = tuple[str | int, ...]  # the keys that lead to a part of a state


def _contents(path: Path, data: np.ndarray, is_verified: bool = False) -> _saved.State:
    try:
        state, checksum = snapshot.parse(data, is_verified)
        _saved.expect(checksum == path.stem, "its checksum does not match its name")
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error
    return state


def _chunks(array: np.ndarray) -> list[np.ndarray]:
    """64 to 128 runs of rows. Their length is a power of two, so they stay the same while the array grows."""
    rows = max(len(array) // _MIN_CHUNKS, _MIN_CHUNK_BYTES * len(array) // array.nbytes, 1)
    rows = 1 << rows.bit_length() - 1
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def _chunks_by_content(data: np.ndarray) -> list[np.ndarray]:
    """Runs of bytes that end where the bytes say. A lane that grows moves later runs, but changes none."""
    words = np.ndarray(len(data) - 7, np.uint64, data, strides=1)  # one begins at every byte
    cuts = [0]
    step = 1 << 18
    for start in range(0, len(words), step):
        for place in np.flatnonzero((words[start : start + step] + _ODD) * _ODD < _CUT_BELOW).tolist():
            if start + place - cuts[-1] >= _MIN_CHUNK_BYTES:
                cuts.append(start + place)
    return np.split(data, cuts[1:])


class Changes:
    """What is still to be written to the arrays that a state shares with the one before it."""

    def __init__(self) -> None:
        self._writes: dict[int, tuple[PatchedArray, list[Write]]] = {}  # by the address of the array

    def add(self, patched: PatchedArray, writes: list[Write]) -> None:
        self._writes[address_of(patched.array)] = patched, writes

    def apply(self) -> None:
        for patched, writes in self._writes.values():
            patched.apply(writes)

    def slots(self, array: np.ndarray) -> np.ndarray | None:
        """Those of the array's slots that may have changed. None stands for all of them."""
        if (found := self._writes.get(address_of(array))) is None:
            return None
        return np.concatenate([np.r_[where] for where, _ in found[1]])


@dataclass
class _Writing:
    """One write: what it was asked for, and what its manifest names so far."""

    tracked: dict[int, SlotArray]  # by address
    count: int
    split_growing: bool
    named: set[str] = field(default_factory=set)
    patched_arrays: dict[int, PatchedArray] = field(default_factory=dict)


@dataclass
class _Reading:
    """What one read has found so far."""

    verified: set[str] = field(default_factory=set)
    places: dict[Place, PatchedArray] = field(default_factory=dict)
    changes: Changes = field(default_factory=Changes)


class StateFolder:
    """:param lenders: other folders, whose pieces are hard-linked and not written again
    :param check: called before each change to the folder, and raises to forbid it
    """

    def __init__(
        self, folder: Path, lenders: Sequence[Path] = (), check: Callable[[], None] = lambda: None
    ) -> None:
        self.folder = folder
        self._lenders = lenders
        self._check = check
        self._mapped: weakref.WeakValueDictionary[str, Piece] = weakref.WeakValueDictionary()
        self._verified: set[str] = set()  # the pieces of arrays that the last `read` checked
        self._patched_arrays: dict[int, PatchedArray] = {}  # by the address of the array
        self._places: dict[Place, PatchedArray] = {}  # those of the last `read`
        self._present: set[str] | None = None  # the folder's pieces, unless a failure may have left others

    def _path(self, checksum: str) -> Path:
        return self.folder / f"{checksum}.piece"

    def _has(self, checksum: str, origin: Path | None) -> bool:
        """Whether the piece is here, or could be brought here from a file that exists."""
        if self._present is not None and checksum in self._present:
            return True
        path = self._path(checksum)
        if path.exists():
            return True
        self._check()
        for source in [folder / path.name for folder in self._lenders] + [origin] * (origin is not None):
            if source is not None and source.exists():
                try:
                    os.link(source, path)
                except OSError:  # another file system, or one without hard links
                    with _files.replacing(path, like=source) as partial_path:
                        shutil.copyfile(source, partial_path)
                return True
        return False

    def _put(self, piece: Piece) -> str:
        if piece.checksum is None or not self._has(piece.checksum, piece.path):
            packed = snapshot.pack(piece.contents())
            if not self._has(packed.checksum, None):
                snapshot.write_packed(self._path(packed.checksum), packed, like=self.folder / MANIFEST)
            piece.checksum = packed.checksum
        if self._present is not None:
            self._present.add(piece.checksum)
        return piece.checksum

    def _put_state(self, state: _saved.State) -> str:
        return self._put(Piece(lambda: state, {}))

    def _map(self, checksum: Any) -> tuple[Path, np.ndarray]:
        _saved.expect(
            type(checksum) is str and PIECE.fullmatch(f"{checksum}.piece"), "a piece has no valid name"
        )
        path = self._path(checksum)
        try:
            return path, map_file(path)[0]
        except FileNotFoundError:
            raise ValueError(f"The file {path} is missing. Put it back from a copy of the folder.") from None

    def _get(self, checksum: Any, label: _saved.State) -> Piece:
        if type(checksum) is not str or (piece := self._mapped.get(checksum)) is None:
            path, data = self._map(checksum)
            piece = self._mapped[checksum] = Piece(partial(_contents, path, data), label, checksum, path)
        return piece

    def write_piece(self, piece: Piece) -> Piece:
        """Write a piece, and give one that maps the file."""
        try:
            return self._get(self._put(piece), piece.label)
        except BaseException:
            self._present = None
            raise

    def settle(self, arrays: Sequence[SlotArray], count: int) -> None:
        """After `read`: these arrays, of a ring with this many transitions, are as the folder has them."""
        known = self._patched_arrays
        self._patched_arrays = {}
        self._places = {}
        for each in arrays:
            if patched := known.get(address := address_of(each.array)):
                patched.settle(each, count)
                self._patched_arrays[address] = patched

    def touch(self, array: np.ndarray, numbers: np.ndarray) -> None:
        if patched := self._patched_arrays.get(address_of(array)):
            patched.touch(numbers)

    def write(
        self,
        state: _saved.State,
        arrays: Sequence[SlotArray] = (),
        count: int = 0,
        split_growing: bool = False,
    ) -> None:
        """Write the pieces, replace the manifest in one step, and delete the pieces it does not name.

        `arrays` are those of the state that change only as transitions are added, of which there have been
        `count`, or as `touch` says. Any other array is read whole to find what has changed.
        With `split_growing`, the open segment is written in chunks. `read` then brings it into memory.
        """
        writing = _Writing({address_of(each.array): each for each in arrays}, count, split_growing)
        try:
            packed = snapshot.pack(self._listed(writing, state))
            self._check()
            snapshot.write_packed(self.folder / MANIFEST, packed)
            self._patched_arrays = writing.patched_arrays
            self._delete_all_but(writing.named)
        except BaseException:
            self._present = None
            raise

    def _listed(self, writing: _Writing, node: Any, by_content: bool = False) -> Any:
        """Write the pieces of a part of a state, and give what the manifest has in its place."""
        if type(node) is Piece:
            if node.is_growing and writing.split_growing:
                return {key: self._listed(writing, x, key == "data") for key, x in node.contents().items()}
            writing.named.add(checksum := self._put(node))
            return {_PIECE: checksum, "label": node.label}
        if isinstance(node, np.ndarray):  # copied, since a program may write to it as it is hashed
            is_large = node.nbytes > INLINE_BYTES
            return self._listed_array(writing, node, by_content) if is_large else node.copy()
        if isinstance(node, dict):
            return {key: self._listed(writing, value) for key, value in node.items()}
        if isinstance(node, Live):
            return self._listed(writing, node.listing)
        return [self._listed(writing, value) for value in node] if isinstance(node, list) else node

    def _listed_array(self, writing: _Writing, array: np.ndarray, by_content: bool) -> _saved.State:
        if each := writing.tracked.get(address := address_of(array)):
            patched = self._patched_arrays.get(address) or PatchedArray(each.array)
            writing.patched_arrays[address] = patched
            entry = patched.write(each, writing.count, len(array), self._put_state)
            writing.named.update(patched.names())
            return entry
        chunks = _chunks_by_content(array) if by_content else _chunks(array)
        writing.named.update(names := [self._put_state({"values": chunk.copy()}) for chunk in chunks])
        return {_CHUNKS: names, "rows": len(array)}

    def _delete_all_but(self, named: set[str]) -> None:
        self._check()
        if self._present is None:
            _files.remove_leftovers(self.folder)
            self._present = {name[:64] for name in filter(PIECE.fullmatch, os.listdir(self.folder))}
        for checksum in self._present - named:
            self._path(checksum).unlink(missing_ok=True)
        self._present = named

    def _array(self, node: _saved.State, get: Callable[[Any], _saved.State]) -> np.ndarray:
        rows = _saved.integer(node, "rows", 1, 1 << 32)
        at = 0
        array = None
        for checksum in _saved.field(node, _CHUNKS, list):
            chunk = _saved.field(get(checksum), "values", np.ndarray)
            array = np.empty((rows, *chunk.shape[1:]), chunk.dtype) if array is None else array
            fits = chunk.ndim and (chunk.dtype, chunk.shape) == (
                array.dtype,
                array[at : at + len(chunk)].shape,
            )
            _saved.expect(fits, "the pieces of an array do not match")
            array[at : at + len(chunk)] = chunk
            at += len(chunk)
        _saved.expect(at == rows, "an array lacks some of its pieces")
        assert array is not None
        return array

    def following(self) -> "StateFolder":
        """One for a later manifest, which does not map or check again what this one has."""
        return copy.copy(self)

    def read(self, manifest: _saved.State) -> Any:
        """The state. Its arrays are in memory; its other pieces are mapped, and checked when first used."""
        self._places = {}
        return self.read_changes(manifest)[0]

    def read_changes(self, manifest: _saved.State) -> tuple[Any, Changes]:
        """The same, but it shares the last state's large arrays, which are right once they are changed."""
        reading = _Reading()
        try:
            state = self._resolved(reading, manifest, ())
        except (RecursionError, TypeError) as error:
            raise ValueError(
                f"The saved data is damaged: its manifest cannot be read ({error!r})."
            ) from error
        self._verified = reading.verified
        self._places = reading.places
        self._patched_arrays = {address_of(patched.array): patched for patched in reading.places.values()}
        return state, reading.changes

    def _verified_state(self, reading: _Reading, checksum: Any) -> _saved.State:
        state = _contents(*self._map(checksum), checksum in self._verified)
        reading.verified.add(checksum)
        return state

    def _resolved(self, reading: _Reading, node: Any, place: Place) -> Any:
        """The reverse of `_listed`."""
        if type(node) is list:
            return [self._resolved(reading, value, (*place, at)) for at, value in enumerate(node)]
        if type(node) is not dict:
            return node
        if _PIECE in node:
            return self._get(node[_PIECE], _saved.field(node, "label", dict))
        get = partial(self._verified_state, reading)
        if PATCHED in node:
            patched, array, writes = PatchedArray.read(node, get, self._places.get(place))
            reading.places[place] = patched
            reading.verified.update(patched.names())
            if writes is not None:
                reading.changes.add(patched, writes)
            return array
        if _CHUNKS in node:
            return self._array(node, get)
        return {key: self._resolved(reading, value, (*place, key)) for key, value in node.items()}

    def manifest(self) -> _saved.State:
        if not (self.folder / MANIFEST).exists():
            os.listdir(self.folder)  # for Python's own errors about the path
            raise ValueError(f"The folder has no {MANIFEST}, so it does not hold a bank.")
        try:
            state = snapshot.read(self.folder / MANIFEST)
            _saved.expect(isinstance(state, dict), "its manifest is not valid")
        except ValueError as error:
            raise ValueError(f"Cannot read {self.folder / MANIFEST}. {error}") from error
        return state
