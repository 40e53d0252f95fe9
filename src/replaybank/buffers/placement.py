"""The `storage_device` of the replay and rollout buffers."""

import warnings
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.buffers.observations import Observations
from replaybank.storage.device.mirrors import Mirrors
from replaybank.storage.device.transfer import find_device


def leaves_observations(env: VecNormalize | None) -> bool:
    """Whether `env` passes observations on as they are. If not, only NumPy's arithmetic gives SB3's bits."""
    return env is None or (type(env) is VecNormalize and not env.norm_obs)


class Placed:
    """A buffer whose observations can be mirrored on a device, and decoded there."""

    _WHY_HOST_ONLY: ClassVar[str | None] = None
    _stored: Observations
    _mirrors: Mirrors | None = None
    device: th.device

    @property
    def storage_device(self) -> th.device | None:
        """Where batches are decoded; `None` is the host. It can be changed at any time."""
        return None if self._mirrors is None else self._mirrors.device

    @storage_device.setter
    def storage_device(self, device: th.device | str | None) -> None:
        if device is not None and self._WHY_HOST_ONLY:
            raise ValueError(
                f"{type(self).__name__} takes no storage_device: {self._WHY_HOST_ONLY}. Leave it out."
            )
        if device is not None and getattr(self, "optimize_memory_usage", False):
            raise ValueError(
                "optimize_memory_usage=True patches each batch on the host, so it cannot be combined with "
                "storage_device. Leave it out: this buffer already stores each frame once."
            )
        self._mirrors = None if device is None else Mirrors(self._stored.stores, find_device(device))

    def _place_again(self, device: str | None) -> None:
        """After unpickling, perhaps on another machine."""
        try:
            self.storage_device = device
        except ValueError:
            message = f"The buffer was kept on {device}, which is absent here. It will sample on the host."
            warnings.warn(message, stacklevel=2)

    def _clear_observations(self) -> None:
        self._stored.clear()
        if self._mirrors is not None:
            self._mirrors.clear()

    def _decode(self, slots: list[np.ndarray], envs: np.ndarray) -> list[Any]:
        """For each array of slots, its observations as tensors on `device`."""
        assert self._mirrors is not None
        found = self._mirrors.read(slots, envs, self.device)
        return [self._stored.arrange(side) for side in zip(*found, strict=True)]
