"""Opening a snapshot."""

import os
from typing import Any

import torch as th
from stable_baselines3.common.utils import get_device

from replaybank import _saved
from replaybank.buffers.her import CompressedHerReplayBuffer
from replaybank.buffers.placement import Placed
from replaybank.buffers.record import DummyRecordBuffer, FramelessRecordBuffer, RecordBuffer
from replaybank.buffers.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
from replaybank.buffers.saving import Saveable, check_version
from replaybank.storage import snapshot
from replaybank.storage.device.transfer import find_device

_CLASSES: list[type[Saveable]] = [
    CompressedReplayBuffer,
    CompressedDictReplayBuffer,
    CompressedHerReplayBuffer,
    RecordBuffer,
    FramelessRecordBuffer,
    DummyRecordBuffer,
]


def from_state(state: Any, device: th.device) -> Any:
    check_version(state)
    kind = _saved.field(state, "kind", str)
    cls = next((cls for cls in _CLASSES if kind == cls.KIND), None)
    if cls is None:
        raise ValueError(f"The saved buffer is of an unknown kind, {kind!r}.")
    buffer = cls.__new__(cls)
    buffer._restore(state, device)
    return buffer


def load(
    path: str | os.PathLike[str],
    device: th.device | str = "auto",
    *,
    storage_device: th.device | str | None = None,
) -> Any:
    """Open a snapshot that a buffer's `save` wrote. No code in the file is run.

    :param device: where a replay buffer puts its samples
    :param storage_device: where a replay buffer decodes them, wherever it did before it was saved
    :raises ValueError: if the file is empty, cut off, damaged, foreign or from a newer release
    """
    device = get_device(device)
    storage_device = None if storage_device is None else find_device(storage_device)
    try:
        buffer = from_state(snapshot.read(path), device)
    except (ValueError, MemoryError) as error:
        cause = error if isinstance(error, ValueError) else f"It needs more memory than there is ({error})."
        raise ValueError(f"Cannot load {os.fspath(path)}. {cause}") from error
    if storage_device is not None:
        if not isinstance(buffer, Placed):
            raise ValueError(f"A {type(buffer).__name__} draws no batches, so it takes no storage_device.")
        buffer.storage_device = storage_device
    return buffer
