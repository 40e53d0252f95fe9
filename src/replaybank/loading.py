"""Opening a snapshot of any kind. torch and SB3 are imported only for the kinds that need them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from replaybank import _saved, records
from replaybank._extras import require
from replaybank.bank import loading
from replaybank.bank.internals import Internals

if TYPE_CHECKING:
    import torch as th


def _restored(state: _saved.State, device: th.device | str) -> Any:
    if state["kind"] == loading.KIND:
        return Internals.restored_bank(state)
    for record in records.RecordBuffer, records.FramelessRecordBuffer, records.DummyRecordBuffer:
        if state["kind"] == record.KIND:
            return records.restored(record, state)
    get_device = require("stable_baselines3.common.utils", "sb3").get_device
    from replaybank.buffers.internals import restorers

    if restore := restorers(get_device(device)).get(state["kind"]):
        return restore(state)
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
        require("torch", "torch")
        from replaybank.device.torch_backend import find_device

        storage_device = find_device(storage_device)
    with loading.naming(path):
        buffer = _restored(loading.read(path), device)
    if storage_device is not None:
        if not hasattr(buffer, "storage_device"):
            raise ValueError(f"A {type(buffer).__name__} gives no tensors, so it takes no storage_device.")
        buffer.storage_device = storage_device
    return buffer
