"""The snapshot file: a tree of state in a safetensors container, specified in docs/snapshots.md."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from replaybank._files import replacing
from replaybank._saved import State, expect
from replaybank.storage.piece import Piece

_MANIFEST, _CHECKSUM, _ARRAY = "replaybank", "sha256", "$array"


def _checksum(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], state: State) -> None:
    """Write beside `path`, flush, then rename: a kill or a full disk leaves the file that was there."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray | Piece) -> State:
        if isinstance(array, Piece):
            return array.contents()
        name = str(len(arrays))
        arrays[name] = np.asarray(array, order="C")
        return {_ARRAY: name}

    manifest = json.dumps(state, default=set_aside)
    Path(path).resolve().parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path) as partial:
            save_file(arrays, partial, {_MANIFEST: manifest, _CHECKSUM: _checksum(manifest, arrays)})
    except SafetensorError as error:
        raise OSError(f"Could not write {path}, and left it as it was: {error}") from error


def read(path: str | os.PathLike[str]) -> Any:
    """The tree that was written. Its checksum is right; its contents have still to be checked."""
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
    expect(metadata.get(_CHECKSUM) == _checksum(metadata[_MANIFEST], arrays), "its checksum does not match")

    def fetch(node: dict[str, Any]) -> Any:
        # Each array serves once, so that the work of loading is bounded by the size of the file.
        return arrays.pop(node[_ARRAY]) if _ARRAY in node else node

    try:
        return json.loads(metadata[_MANIFEST], object_hook=fetch)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"The saved buffer is damaged: its manifest cannot be read ({error!r}).") from error
