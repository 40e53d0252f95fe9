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
    """`CompressedReplayBuffer` with a `storage_device`, under its name in sb3-extra-buffers.

    :param args: as in `CompressedReplayBuffer`
    :param buffer_device: the `storage_device`; by default, `device`
    :param storage_device: another name for `buffer_device`
    :param max_slot_bytes: has no effect: the buffer takes the memory that its data needs
    :param options: as in `CompressedReplayBuffer`
    :raises ValueError: if both names are given, or the device does not exist

    Example::

        model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=GpuReplayBuffer)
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
    """`CompressedRolloutBuffer` with a `storage_device`, under its name in sb3-extra-buffers.

    :param args: as in `CompressedRolloutBuffer`
    :param buffer_device: the `storage_device`; by default, `device`
    :param storage_device: another name for `buffer_device`
    :param heap_bytes: has no effect
    :param max_slot_bytes: has no effect
    :param options: as in `CompressedRolloutBuffer`
    :raises ValueError: if both names are given, or the device does not exist

    Example::

        model = PPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=GpuRolloutBuffer)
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
