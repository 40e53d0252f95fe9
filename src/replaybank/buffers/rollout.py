"""The rollout buffers. SB3's own code does everything but keep the observations."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, DictRolloutBuffer, RolloutBuffer

from replaybank import _arguments, _attributes
from replaybank._arguments import whole_number
from replaybank._saved import check_version
from replaybank.bank.owners.frame_ring import FrameRing
from replaybank.buffers import options
from replaybank.buffers.observations import Sb3Observations
from replaybank.device import tensors
from replaybank.schema import lenient
from replaybank.schema.compression import parse_method
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS
from replaybank.storage.array_view import ObservationView
from replaybank.storage.base import OBS
from replaybank.storage.piece import detached

_FLOAT = np.dtype(np.float32)


class CompressedRollouts(_attributes.Measured, RolloutBuffer):
    """Goes in front of any of SB3's or sb3-contrib's rollout buffers."""

    _WHY_HOST_ONLY: ClassVar[str | None] = None
    _threads: int | None = None
    _is_gathering = False  # a batch's arrays, which `to_torch` then leaves on the host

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
        threads: int | None = None,
        **parent_arguments: Any,
    ) -> None:
        if isinstance(self, DictRolloutBuffer) != isinstance(observation_space, spaces.Dict):
            raise ValueError(
                f"{type(self).__name__} does not fit the observation space {observation_space}. "
                "The classes with Dict in their names are for Dict spaces, and only for those."
            )
        n_envs = whole_number("n_envs", n_envs, 1, MAX_ENVS)
        buffer_size = _arguments.size("buffer_size", buffer_size, 1, MAX_TRANSITIONS // n_envs)
        self.normalize_images = normalize_images
        self.compression_method = parse_method(compression_method, compression_kwargs)
        lenient.refuse_other_spaces(observation_space)
        self._threads = threads
        self._ring = FrameRing(observation_space, buffer_size, n_envs, self.compression_method, threads)
        self._stored = Sb3Observations(self._ring)
        self.storage_device = storage_device
        parent_arguments |= {"device": device, "gae_lambda": gae_lambda, "gamma": gamma, "n_envs": n_envs}
        super().__init__(buffer_size, observation_space, action_space, **parent_arguments)

    @property
    def storage_device(self) -> th.device | None:
        """Where batches are decoded; `None` is the host. It can be changed at any time."""
        return self._stored.device

    @storage_device.setter
    def storage_device(self, device: th.device | str | None) -> None:
        self._stored.place(options.storage_device(self, device))

    def _stored_memory(self) -> dict[str, int]:
        return self._stored.memory()

    def _stored_plain_bytes(self) -> int:
        return self._ring.plain_bytes

    def _show_observations(self) -> None:
        self.obs_shape = self._stored.each(lambda part: part.shape)
        self.observations = self._stored.each(lambda part: ObservationView(part, flat=self.generator_ready))

    @contextmanager
    def _without_observations(self) -> Iterator[Any]:
        """Let the parent work on observations of no elements, and give one such to add."""
        self.obs_shape = self._stored.each(lambda _: (0,))
        self.observations = self._stored.each(lambda _: np.empty((self.buffer_size, self.n_envs, 0)))
        try:
            yield self._stored.each(lambda _: np.empty((self.n_envs, 0)))
        finally:
            self._show_observations()

    def reset(self) -> None:
        with self._ring.writing:
            self._ring.clear()
            with self._without_observations():
                super().reset()

    def add(
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any, **others: Any
    ) -> None:
        """Store one step of every environment, whole or not at all."""
        if self.full:
            raise ValueError(f"The rollout already holds its {self.buffer_size} steps. Call reset() first.")
        obs = self._stored.check("obs", obs)
        row = (self.n_envs,)
        action = lenient.column("action", action, (self.n_envs, self.action_dim), self.actions.dtype)
        reward = lenient.column("reward", reward, row, _FLOAT)
        episode_start = lenient.column("episode_start", episode_start, row, _FLOAT)
        value = th.from_numpy(lenient.column("value", value, row, _FLOAT))
        log_prob = th.from_numpy(lenient.column("log_prob", log_prob, row, _FLOAT))
        pos = self.pos
        add = super().add

        def store_the_rest() -> None:
            self.pos = pos
            self.full = False
            with self._without_observations() as nothing:
                add(nothing, action, reward, episode_start, value, log_prob, **others)

        with self._ring.writing:
            if pos != self._ring.rows:
                self._go_back_to(pos)
            self._ring.add(obs, store_the_rest)
        if self.full:
            self._ring.seal()

    def _go_back_to(self, pos: int) -> None:
        """A program has set `pos`. The rollout becomes what a pickle of its first rows would hold."""
        if not 0 <= pos < self._ring.rows:
            raise ValueError(
                "`pos` was changed from outside, but rows can only be added in order. Use reset()."
            )
        self._ring.rewind(pos)

    @staticmethod
    def swap_and_flatten(arr: Any) -> Any:
        return arr.flattened() if isinstance(arr, ObservationView) else BaseBuffer.swap_and_flatten(arr)

    def to_torch(self, array: np.ndarray, copy: bool = True) -> Any:
        return array if self._is_gathering else super().to_torch(array, copy)

    def _get_samples(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(self).to_torch is CompressedRollouts.to_torch and not self._WHY_HOST_ONLY
        if self._stored.outlet is None and not (is_plain and th.device(self.device).type == "cuda"):
            batch = super()._get_samples(batch_inds, *args, **kwargs)
        else:
            batch = self._through_outlet(batch_inds, *args, **kwargs)
        if self.normalize_images:
            return batch._replace(observations=tensors.as_floats(batch.observations, scale=True))
        return batch

    def _through_outlet(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        """The parent's batch, with all its arrays sent to the device together."""
        size = self.buffer_size * self.n_envs
        default = tensors.default_outlet(self.device)
        with self._without_observations():
            self.observations = self._stored.each(lambda _: np.empty((size, 0), np.uint8))
            try:
                self._is_gathering = True
                batch = super()._get_samples(batch_inds, *args, **kwargs)  # which also checks the indices
            finally:
                del self._is_gathering
        envs, slots = np.divmod(np.asarray(batch_inds, np.int64) % size, self.buffer_size)
        ring = self._ring
        outlet = self._stored.outlet or default
        with ring.lock:
            fetched = outlet.fetch(ring.stores, self._stored.parts[0].places(slots, envs, OBS))
        decoded, sent = outlet.finish(fetched, None, list[Any](batch[1:]), ring.threads)
        batch = type(batch)(*self._stored.sides(decoded), *sent)
        return batch if outlet.device == default.device else tensors.moved(batch, self.device)

    def reconstruct_obs(self, idx: int) -> Any:
        """Decode one observation.

        :param idx: its index in the batches of `get`, which is `env * buffer_size + step`
        :returns: a tensor, or a dict of them
        """
        return self._stored.each(lambda part: self.to_torch(ObservationView(part, flat=True)[idx]))

    def __getstate__(self) -> dict[str, Any]:
        with self._ring.writing, self._ring.lock:
            kept = {
                name: x for name, x in vars(self).items() if name not in ("_ring", "_stored", "observations")
            }
            kept |= {name: x.copy() for name, x in kept.items() if type(x) is np.ndarray}
            kept["device"] = str(self.device)
            state = detached(self._ring.state(self.pos)) | {"attributes": kept}
        return state | self._stored.pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        vars(self).update(state["attributes"])
        self.device = tensors.present_device(str(self.device))
        sizes = self.buffer_size, self.n_envs
        self._ring = FrameRing(self.observation_space, *sizes, self.compression_method, self._threads)
        self._ring.restore(state, self.pos)
        self._stored = Sb3Observations(self._ring)
        self._stored.place_again(state)
        self._show_observations()


class CompressedRolloutBuffer(CompressedRollouts, RolloutBuffer):
    """SB3's `RolloutBuffer` with compressed observations. From the same seed it gives the same batches.

    The arguments up to `n_envs` are SB3's, and an algorithm passes them itself. Give the others in
    `rollout_buffer_kwargs`. Those from `dtypes` to `decompression_kwargs` are for programs written for
    sb3-extra-buffers.

    :param buffer_size: the number of steps of each environment in a rollout
    :param observation_space: of one environment
    :param action_space: of one environment
    :param device: where the batches go
    :param gae_lambda: the lambda of generalized advantage estimation
    :param gamma: the discount
    :param n_envs: the number of environments in each `add`
    :param dtypes: has no effect
    :param normalize_images: give observations as float32, divided by 255
    :param compression_method: leave it out. `"none"` keeps plain arrays, and `"zstd"` uses only zstd.
    :param compression_kwargs: `compresslevel` sets the level of `"zstd"`
    :param decompression_kwargs: has no effect
    :param storage_device: keep a copy of the observations on this torch device, and decode batches there
    :param threads: the most threads that one batch may use; by default, up to 8 of the process's cores
    :param parent_arguments: passed to the parent class from SB3 or sb3-contrib
    :raises ValueError: if an argument is out of range, or the observation space is a `Dict`

    Example::

        model = PPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=CompressedRolloutBuffer)
    """


class CompressedDictRolloutBuffer(CompressedRolloutBuffer, DictRolloutBuffer):
    """SB3's `DictRolloutBuffer`. Each key is compressed, or not, on its own.

    It has the arguments and members of `CompressedRolloutBuffer`.

    :raises ValueError: if the observation space is not a `Dict`

    Example::

        model = PPO("MultiInputPolicy", SimpleMultiObsEnv(), rollout_buffer_class=CompressedDictRolloutBuffer)
    """
