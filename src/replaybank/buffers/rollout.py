"""The rollout buffers. SB3's own code does everything but keep the observations."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.utils import get_device

from replaybank import _arguments
from replaybank._arguments import whole_number
from replaybank.buffers import checks, compat
from replaybank.buffers.accounting import Accounted
from replaybank.buffers.observations import Observations
from replaybank.buffers.placement import Placed
from replaybank.buffers.saving import VERSION, check_version
from replaybank.storage.device.transfer import upload
from replaybank.storage.view import ObservationView

_FLOAT = np.dtype(np.float32)


class CompressedRollouts(Placed, Accounted, RolloutBuffer):
    """Goes in front of any of SB3's or sb3-contrib's rollout buffers."""

    _stored: Observations

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        dtypes: Any = None,
        normalize_images: bool = False,
        compression_method: str | None = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        *,
        storage_device: th.device | str | None = None,
        **parent_arguments: Any,
    ) -> None:
        if isinstance(self, DictRolloutBuffer) != isinstance(observation_space, spaces.Dict):
            raise ValueError(
                f"{type(self).__name__} does not fit the observation space {observation_space}. "
                "The classes with Dict in their names are for Dict spaces, and only for those."
            )
        n_envs = whole_number("n_envs", n_envs, 1, checks.MAX_ENVS)
        buffer_size = _arguments.size("buffer_size", buffer_size, 1, checks.MAX_TRANSITIONS // n_envs)
        self.normalize_images = normalize_images
        self.compression_method = compat.parse_method(compression_method, compression_kwargs)
        self._stored = Observations(observation_space, buffer_size, n_envs, 1, self.compression_method)
        self.storage_device = storage_device
        parent_arguments |= {"device": device, "gae_lambda": gae_lambda, "gamma": gamma, "n_envs": n_envs}
        super().__init__(buffer_size, observation_space, action_space, **parent_arguments)

    def _show_observations(self) -> None:
        self.observations = self._stored.each(lambda store: ObservationView(store, flat=self.generator_ready))

    @contextmanager
    def _without_observations(self) -> Iterator[Any]:
        """Let the parent work on observations of no elements, and give one such to add."""
        shapes, self.obs_shape = self.obs_shape, self._stored.each(lambda _: (0,))
        self.observations = self._stored.each(lambda _: np.empty((self.buffer_size, self.n_envs, 0)))
        try:
            yield self._stored.each(lambda _: np.empty((self.n_envs, 0)))
        finally:
            self.obs_shape = shapes
            self._show_observations()

    def reset(self) -> None:
        self._clear_observations()
        with self._without_observations():
            super().reset()

    def add(
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any, **others: Any
    ) -> None:
        """Store one step of every environment. A step that is refused changes nothing."""
        if self.full:
            raise ValueError(f"The rollout already holds its {self.buffer_size} steps. Call reset() first.")
        obs, row = self._stored.check("obs", obs), (self.n_envs,)
        action = checks.column("action", action, (self.n_envs, self.action_dim), self.actions.dtype)
        reward = checks.column("reward", reward, row, _FLOAT)
        episode_start = checks.column("episode_start", episode_start, row, _FLOAT)
        value = th.from_numpy(checks.column("value", value, row, _FLOAT))
        log_prob = th.from_numpy(checks.column("log_prob", log_prob, row, _FLOAT))
        with self._without_observations() as nothing:
            super().add(nothing, action, reward, episode_start, value, log_prob, **others)
        self._stored.add(obs)
        if self.full:
            for store in self._stored.stores:
                store.seal()

    @staticmethod
    def swap_and_flatten(arr: Any) -> Any:
        return arr.flattened() if isinstance(arr, ObservationView) else BaseBuffer.swap_and_flatten(arr)

    def to_torch(self, array: np.ndarray, copy: bool = True) -> th.Tensor:
        if self._mirrors is None:
            return super().to_torch(array, copy)
        return upload(np.array(array, copy=copy or None), th.device(self.device))

    def _get_samples(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        if self._mirrors is None:
            batch = super()._get_samples(batch_inds, *args, **kwargs)
        else:
            size = self.buffer_size * self.n_envs
            with self._without_observations():
                self.observations = self._stored.each(lambda _: np.empty((size, 0), np.uint8))
                batch = super()._get_samples(batch_inds, *args, **kwargs)  # which also checks the indices
            envs, slots = np.divmod(np.asarray(batch_inds, np.int64) % size, self.buffer_size)
            batch = batch._replace(observations=self._decode([slots], envs)[0])
        if self.normalize_images:
            return batch._replace(observations=compat.as_floats(batch.observations, scale=True))
        return batch

    def reconstruct_obs(self, idx: int) -> Any:
        """The observation that a batch index of `get` stands for, as a tensor."""
        return self._stored.each(lambda store: self.to_torch(ObservationView(store, flat=True)[idx]))

    def __getstate__(self) -> dict[str, Any]:
        attributes = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_stored", "_mirrors", "observations")
        }
        attributes["device"] = str(self.device)
        state = {"version": VERSION, "attributes": attributes, "observations": self._stored.state()}
        return state | {"storage_device": self.storage_device and str(self.storage_device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        vars(self).update(state["attributes"])
        self.device = get_device(self.device)
        self._stored = Observations(
            self.observation_space, self.buffer_size, self.n_envs, 1, self.compression_method
        )
        self._stored.restore(state, self.pos)
        self._place_again(state.get("storage_device"))
        self._show_observations()


class CompressedRolloutBuffer(CompressedRollouts, RolloutBuffer):
    """SB3's `RolloutBuffer`, batch for batch, with compressed observations."""


class CompressedDictRolloutBuffer(CompressedRolloutBuffer, DictRolloutBuffer):
    """SB3's `DictRolloutBuffer`, with each key stored in the way that suits it."""
