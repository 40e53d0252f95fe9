"""A state kept as a folder: a manifest, and pieces that are named by their checksums and never change.

So writing a state again writes only what is new. docs/formats.md specifies the format.
"""

import os
import re
import shutil
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaybank import _files, _saved
from replaybank.storage import snapshot
from replaybank.storage.mapping import map_file
from replaybank.storage.piece import Piece

MANIFEST = "bank.manifest"
PIECE = re.compile(r"[0-9a-f]{64}\.piece")
_PIECE, _CHUNKS = "$piece", "$chunks"
_MIN_CHUNK_BYTES, _MIN_CHUNKS = 16 << 10, 64
_ODD, _CUT_BELOW = np.uint64(0x9E3779B97F4A7C15), np.uint64(1 << 48)  # a hash that cuts at one word in 65,536


def _contents(path: Path, data: np.ndarray) -> _saved.State:
    try:
        state, checksum = snapshot.parse(data)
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
    cuts, step = [0], 1 << 18
    for start in range(0, len(words), step):
        for place in np.flatnonzero((words[start : start + step] + _ODD) * _ODD < _CUT_BELOW).tolist():
            if start + place - cuts[-1] >= _MIN_CHUNK_BYTES:
                cuts.append(start + place)
    return np.split(data, cuts[1:])


class Shelf:
    """:param lenders: other folders, whose pieces are hard-linked and not written again"""

    def __init__(self, folder: Path, lenders: Sequence[Path] = ()) -> None:
        self.folder, self._lenders = folder, lenders
        self._mapped: weakref.WeakValueDictionary[str, Piece] = weakref.WeakValueDictionary()

    def _path(self, checksum: str) -> Path:
        return self.folder / f"{checksum}.piece"

    def _has(self, checksum: str, origin: Path | None) -> bool:
        """Whether the piece is here, or could be brought here from a file that exists."""
        path = self._path(checksum)
        if path.exists():
            return True
        for source in [folder / path.name for folder in self._lenders] + [origin] * (origin is not None):
            if source is not None and source.exists():
                try:
                    os.link(source, path)
                except OSError:  # another file system, or one without hard links
                    with _files.replacing(path) as partial_path:
                        shutil.copyfile(source, partial_path)
                return True
        return False

    def _put(self, piece: Piece) -> str:
        if piece.checksum is None or not self._has(piece.checksum, piece.path):
            packed = snapshot.pack(piece.contents())
            if not self._has(packed.checksum, None):
                snapshot.write_packed(self._path(packed.checksum), packed)
            piece.checksum = packed.checksum
        return piece.checksum

    def _get(self, checksum: Any, label: _saved.State) -> Piece:
        _saved.expect(
            type(checksum) is str and PIECE.fullmatch(f"{checksum}.piece"), "a piece has no valid name"
        )
        if (piece := self._mapped.get(checksum)) is None:
            path = self._path(checksum)
            try:
                piece = Piece(partial(_contents, path, map_file(path)), label, checksum, path)
            except FileNotFoundError:
                raise ValueError(
                    f"The file {path} is missing. Put it back from a copy of the folder."
                ) from None
            self._mapped[checksum] = piece
        return piece

    def shelve(self, piece: Piece) -> Piece:
        """Write a piece, and give one that maps the file."""
        return self._get(self._put(piece), piece.label)

    def write(self, state: _saved.State, split_growing: bool = False) -> None:
        """Write the pieces, replace the manifest in one step, and delete the pieces it does not name.

        With `split_growing`, the open segment is written in chunks. `read` then brings it into memory.
        """
        named = set()

        def put(piece: Piece) -> str:
            named.add(checksum := self._put(piece))
            return checksum

        def listed(node: Any, by_content: bool = False) -> Any:
            if isinstance(node, Piece) and node.is_growing and split_growing:
                return {key: listed(value, key == "data") for key, value in node.contents().items()}
            if isinstance(node, Piece):
                return {_PIECE: put(node), "label": node.label}
            if isinstance(node, np.ndarray) and node.nbytes > 2 * _MIN_CHUNK_BYTES:
                chunks = _chunks_by_content(node) if by_content else _chunks(node)
                pieces = [Piece(partial(dict, values=chunk), {}) for chunk in chunks]
                return {_CHUNKS: list(map(put, pieces)), "rows": len(node)}
            if isinstance(node, dict):
                return {key: listed(value) for key, value in node.items()}
            return list(map(listed, node)) if isinstance(node, list) else node

        snapshot.write(self.folder / MANIFEST, listed(state))
        for name in os.listdir(self.folder):
            if name.partition(".")[0] not in named and PIECE.fullmatch(name):
                (self.folder / name).unlink()

    def _array(self, node: _saved.State) -> np.ndarray:
        rows, at, array = _saved.integer(node, "rows", 1, 1 << 32), 0, None
        for checksum in _saved.field(node, _CHUNKS, list):
            chunk = _saved.field(self._get(checksum, {}).contents(), "values", np.ndarray)
            array = np.empty((rows, *chunk.shape[1:]), chunk.dtype) if array is None else array
            fits = chunk.ndim and (chunk.dtype, chunk.shape) == (
                array.dtype,
                array[at : at + len(chunk)].shape,
            )
            _saved.expect(fits, "the pieces of an array do not match")
            array[at : at + len(chunk)], at = chunk, at + len(chunk)
        _saved.expect(at == rows, "an array lacks some of its pieces")
        assert array is not None
        return array

    def read(self) -> Any:
        """The state. Its arrays are in memory; its other pieces are mapped, and checked when first used."""

        def resolved(node: _saved.State) -> Any:
            if _PIECE in node:
                return self._get(node[_PIECE], _saved.field(node, "label", dict))
            return self._array(node) if _CHUNKS in node else node

        return self.manifest(resolved)

    def manifest(self, resolve: Callable[[_saved.State], Any] | None = None) -> _saved.State:
        os.listdir(self.folder)  # for Python's own errors about the path
        if not (self.folder / MANIFEST).exists():
            raise ValueError(f"The folder has no {MANIFEST}, so it does not hold a bank.")
        state = snapshot.read(self.folder / MANIFEST, resolve)
        _saved.expect(isinstance(state, dict), "its manifest is not valid")
        return state
