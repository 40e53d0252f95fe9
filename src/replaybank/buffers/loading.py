"""Opening a snapshot of any kind. torch and SB3 are imported only for the kinds that need them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from replaybank import _saved
from replaybank.bank import adopting, loading
from replaybank.bank.bank import bank_over

if TYPE_CHECKING:
    import torch as th


def _sb3_buffer(state: _saved.State, device: th.device | str) -> Any:
    from stable_baselines3.common.utils import get_device

    from replaybank.buffers import her, record, replay

    for cls in (
        replay.CompressedReplayBuffer,
        replay.CompressedDictReplayBuffer,
        her.CompressedHerReplayBuffer,
    ):
        if state["kind"] == cls.KIND:
            return replay.restored(cls, state, get_device(device))
    for other in record.RecordBuffer, record.FramelessRecordBuffer, record.DummyRecordBuffer:
        if state["kind"] == other.KIND:
            return record.restored(other, state)
    raise ValueError(f"The saved buffer is of an unknown kind, {state['kind']!r}.")


def load(
    path: str | os.PathLike[str],
    device: th.device | str = "auto",
    *,
    storage_device: th.device | str | None = None,
) -> Any:
    """Open a snapshot that `save` wrote. No code in the file is run.

    :param path: the file
    :param device: where an SB3 replay buffer puts its samples
    :param storage_device: the torch device on which it decodes them; by default the host, even if the saved
        buffer used a device
    :returns: a `Bank` or a buffer, of the class that was saved
    :raises ValueError: if the file is empty, cut off, damaged, of another format or from a newer release

    Example::

        bank.save("cartpole.bank")
        assert isinstance(load("cartpole.bank"), Bank)
    """
    if storage_device is not None:
        from replaybank.device.torch_backend import find_device

        storage_device = find_device(storage_device)
    with loading.naming(path):
        state = loading.read(path)
        buffer = (
            bank_over(adopting.own_ring(state))
            if state["kind"] == loading.KIND
            else _sb3_buffer(state, device)
        )
    if storage_device is not None:
        if not hasattr(buffer, "storage_device"):
            raise ValueError(f"A {type(buffer).__name__} gives no tensors, so it takes no storage_device.")
        buffer.storage_device = storage_device
    return buffer
