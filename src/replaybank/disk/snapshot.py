"""The snapshot file: a tree of state in a safetensors container, specified in docs/internals.md."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from functools import cache
from math import prod
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save, save_file

from replaybank._files import replacing
from replaybank._saved import State, expect
from replaybank.storage.piece import Live, Piece

_MANIFEST = "replaybank"
_CHECKSUM = "sha256"
_ARRAY = "$array"
_MAX_HEADER = 100_000_000  # bytes, as in safetensors
_DTYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)} | {
    "BOOL": "?"
}


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # which NumPy works out in Python each time


def _checksum(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, array in sorted(arrays.items()):
        as_json = f'[{json.dumps(name)}, "{_name_of(array.dtype)}", {list(array.shape)}]'
        digest.update(as_json.encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class Packed(NamedTuple):
    manifest: str
    arrays: dict[str, np.ndarray]
    checksum: str


def pack(state: State, scratch: Path | None = None) -> Packed:
    """`scratch` is a folder for the temporary files of what may not fit in memory."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: np.ndarray | Piece | Live) -> State:
        if isinstance(value, Live):
            return value.contents(scratch)
        if isinstance(value, Piece):
            return value.contents()
        name = str(len(arrays))
        arrays[name] = np.asarray(value, order="C")
        return {_ARRAY: name}

    manifest = json.dumps(state, default=set_aside)
    return Packed(manifest, arrays, _checksum(manifest, arrays))


def to_bytes(state: State) -> bytes:
    packed = pack(state)
    return save(packed.arrays, {_MANIFEST: packed.manifest, _CHECKSUM: packed.checksum})


def write_packed(path: str | os.PathLike[str], packed: Packed, like: Path | None = None) -> None:
    """`like` is as in `replacing`."""
    try:
        with replacing(path, like) as partial:
            save_file(packed.arrays, partial, {_MANIFEST: packed.manifest, _CHECKSUM: packed.checksum})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))  # It has the errno nowhere else.
        message = f"Could not write {path}, and left it as it was: {error}"
        raise (OSError(int(code[1]), message) if code else OSError(message)) from error


def write(path: str | os.PathLike[str], state: State) -> None:
    """Write beside `path`, flush, then rename: a kill or a full disk leaves the file that was there."""
    (folder := Path(path).expanduser().resolve().parent).mkdir(parents=True, exist_ok=True)
    write_packed(path, pack(state, folder))


def _verify(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> None:
    expect(metadata.get(_CHECKSUM) == _checksum(metadata[_MANIFEST], arrays), "its checksum does not match")


def _unpack(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> Any:
    def fetch(node: dict[str, Any]) -> Any:
        # Each array serves once, so that the work of loading is bounded by the size of the file.
        return arrays.pop(node[_ARRAY]) if _ARRAY in node else node

    try:
        return json.loads(metadata[_MANIFEST], object_hook=fetch)
    except (json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"The saved data is damaged: its manifest cannot be read ({error!r}).") from error


class _Place(NamedTuple):
    """Where an array lies in a snapshot's bytes."""

    start: int
    stop: int
    dtype: np.dtype
    shape: list[int]


def _header(length: int, take: Callable[[int], bytes], size: int) -> tuple[dict[str, str], dict[str, _Place]]:
    """The metadata and the arrays of a snapshot of `size` bytes.

    Its first eight give the `length` of the JSON that follows, and `take` reads so many bytes of that.
    safetensors' own reader gives no views of bytes that are in memory or mapped.
    """
    try:
        expect(length <= min(_MAX_HEADER, size - 8), "its header is too long")
        header = json.loads(take(length))
        metadata = header.pop("__metadata__", None) or {}
        places = {}
        end = start = 8 + length
        for name, entry in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
            begin, stop = (start + index(offset) for offset in entry["data_offsets"])
            dtype = np.dtype(_DTYPES[entry["dtype"]])
            shape = list(map(index, entry["shape"]))
            np.ndarray(shape, np.uint8, b"0", strides=[0] * len(shape))  # for NumPy's limits on shapes
            size_fits = 0 <= stop - begin == prod(shape) * dtype.itemsize
            expect(begin == end and size_fits, "an array is misplaced")
            places[name] = _Place(begin, stop, dtype, shape)
            end = stop
        expect(end == size and all(type(each) is str for each in metadata.values()), "its header is wrong")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError("The file is cut off or damaged, or is not a replaybank snapshot.") from error
    if _MANIFEST not in metadata:
        raise ValueError("This safetensors file is not a replaybank snapshot, or its header is damaged.")
    return metadata, places


def parse(data: np.ndarray, is_verified: bool = False) -> tuple[Any, str]:
    """The tree and checksum in a snapshot's bytes. Its arrays are views of them."""
    length = int.from_bytes(data[:8].tobytes(), "little")
    metadata, places = _header(length, lambda count: data[8 : 8 + count].tobytes(), len(data))
    arrays = {name: np.ndarray(x.shape, x.dtype, data, x.start) for name, x in places.items()}
    if not is_verified:
        _verify(metadata, arrays)
    return _unpack(metadata, arrays), metadata[_CHECKSUM]


def read(path: str | os.PathLike[str]) -> Any:
    """The tree that was written. Its checksum is right; its contents have still to be checked.

    Each array has memory of its own, so that a bank frees it when it drops those transitions.
    """
    with open(os.path.expanduser(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        opening = file.read(9)
        if not opening:
            raise ValueError("The file is empty.")
        if opening[8:] != b"{" and len(opening) == 9:
            raise ValueError(
                "This is not a replaybank snapshot, or its first bytes are damaged. "
                "A pickle from save_replay_buffer opens with the model's load_replay_buffer."
            )
        file.seek(8)
        metadata, places = _header(int.from_bytes(opening[:8], "little"), file.read, size)
        arrays = {name: np.empty(place.shape, place.dtype) for name, place in places.items()}
        for array in arrays.values():
            file.readinto(array.reshape(-1).view(np.uint8).data)
    _verify(metadata, arrays)
    return _unpack(metadata, arrays)
