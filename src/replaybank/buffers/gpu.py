"""The device buffers, under the names and arguments that sb3-extra-buffers gives them."""

from typing import Any

import torch as th

from replaybank.buffers.replay import CompressedReplayBuffer
from replaybank.buffers.rollout import CompressedRolloutBuffer

Device = th.device | str


def _chosen(buffer_device: Device | None, storage_device: Device | None, device: th.device) -> Device:
    if buffer_device is not None and storage_device is not None:
        raise ValueError("buffer_device and storage_device are two names for one thing. Pass only one.")
    return next(each for each in (buffer_device, storage_device, device) if each is not None)


class GpuReplayBuffer(CompressedReplayBuffer):
    """`CompressedReplayBuffer` with `storage_device=buffer_device`, which defaults to `device`.

    `max_slot_bytes` is accepted and has no effect: the buffer takes the room that its data needs.
    """

    def __init__(
        self,
        *args: Any,
        buffer_device: Device | None = None,
        storage_device: Device | None = None,
        max_slot_bytes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.storage_device = _chosen(buffer_device, storage_device, self.device)


class GpuRolloutBuffer(CompressedRolloutBuffer):
    """`CompressedRolloutBuffer` with `storage_device=buffer_device`, which defaults to `device`.

    `heap_bytes` and `max_slot_bytes` are accepted and have no effect.
    """

    def __init__(
        self,
        *args: Any,
        buffer_device: Device | None = None,
        storage_device: Device | None = None,
        heap_bytes: int | None = None,
        max_slot_bytes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.storage_device = _chosen(buffer_device, storage_device, self.device)
