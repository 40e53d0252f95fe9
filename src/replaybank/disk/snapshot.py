"""The snapshot file: a tree of state in a safetensors container, specified in docs/formats.md."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save, save_file

from replaybank._files import replacing
from replaybank._saved import State, expect
from replaybank.storage.piece import Live, Piece

_MANIFEST, _CHECKSUM, _ARRAY = "replaybank", "sha256", "$array"
_DTYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)} | {
    "BOOL": "?"
}


def _checksum(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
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
        code = re.search(r"os error (\d+)", str(error))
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
        raise ValueError(f"The saved buffer is damaged: its manifest cannot be read ({error!r}).") from error


def parse(data: np.ndarray, is_verified: bool = False) -> tuple[Any, str]:
    """The tree and checksum in a snapshot's bytes. Its arrays are views, which safetensors cannot give."""
    try:
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        header = json.loads(data[8:start].tobytes())
        metadata, arrays, size = header.pop("__metadata__"), {}, start
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            arrays[name] = (
                data[start + begin : start + end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
            )
            size += arrays[name].nbytes
        expect(isinstance(metadata[_MANIFEST], str) and size == len(data), "its header does not match it")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError("The file is cut off or damaged.") from error
    if not is_verified:
        _verify(metadata, arrays)
    return _unpack(metadata, arrays), metadata[_CHECKSUM]


def read(path: str | os.PathLike[str]) -> Any:
    """The tree that was written. Its checksum is right; its contents have still to be checked."""
    path = os.path.expanduser(path)
    with open(path, "rb") as file:  # for Python's own errors about the path
        opening = file.read(9)
    if not opening:
        raise ValueError("The file is empty.")
    if opening[8:] != b"{" and len(opening) == 9:
        raise ValueError(
            "This is not a replaybank snapshot, or its first bytes are damaged. "
            "A pickle from save_replay_buffer opens with the model's load_replay_buffer."
        )
    try:
        with safe_open(path, framework="np", backend="pread") as container:
            metadata = container.metadata() or {}
            if _MANIFEST not in metadata:
                raise ValueError(
                    "This safetensors file is not a replaybank snapshot, or its header is damaged."
                )
            arrays = {name: container.get_tensor(name) for name in container.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: a dtype that NumPy lacks
        raise ValueError(
            f"The file is cut off or damaged, or is not a replaybank snapshot: {error}."
        ) from error
    _verify(metadata, arrays)
    return _unpack(metadata, arrays)
