"""The replay buffers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer, DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from replaybank import _arguments
from replaybank._arguments import fraction, whole_number
from replaybank.buffers import checks, compat, tensors
from replaybank.buffers.accounting import Accounted
from replaybank.buffers.algorithm_check import warn_if_algorithm_differs
from replaybank.buffers.observations import Observations
from replaybank.buffers.placement import Placed, leaves_observations
from replaybank.buffers.replay_state import COLUMNS, ReplayState
from replaybank.sampling import nstep, uniform
from replaybank.sampling.priorities import Priorities
from replaybank.storage.base import NEXT, OBS
from replaybank.storage.factory import as_array

_MAX_STEPS = 1 << 16
_FLOAT = np.dtype(np.float32)


class PrioritizedSamples(NamedTuple):
    """SB3's samples, with importance weights and the indices that `update_priorities` takes."""

    observations: Any
    actions: th.Tensor
    next_observations: Any
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None
    weights: th.Tensor
    indices: np.ndarray


class CompressedReplayBuffer(ReplayState, Placed, Accounted, ReplayBuffer):
    """SB3's `ReplayBuffer`, sample for sample, in a small fraction of the memory.

    The first arguments are SB3's. Those from `dtypes` to `output_dtype` are for programs written for
    sb3-extra-buffers, and are explained in docs/migrating.md.

    :param n_steps: sum this many rewards, discounted by `gamma`, before bootstrapping
    :param prioritized: draw in proportion to `priority ** alpha`, with importance weights of exponent `beta`
    :param storage_device: keep a copy of the observations on this torch device, and decode batches there
    """

    _stored: Observations

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        dtypes: Any = None,
        normalize_images: bool = False,
        compression_method: str | None = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        output_dtype: Literal["raw", "float"] = "raw",
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        storage_device: th.device | str | None = None,
    ) -> None:
        foreign = set(vars(self))
        n_envs = whole_number("n_envs", n_envs, 1, checks.MAX_ENVS)
        rows = max(_arguments.size("buffer_size", buffer_size, 1, checks.MAX_TRANSITIONS) // n_envs, 1)
        self.optimize_memory_usage = bool(optimize_memory_usage)
        self.handle_timeout_termination = bool(handle_timeout_termination)
        self.normalize_images, self.output_dtype = bool(normalize_images), output_dtype
        self.compression_method = compat.parse_method(compression_method, compression_kwargs)
        self.n_steps = whole_number("n_steps", n_steps, 1, _MAX_STEPS)
        self.gamma, self.prioritized = fraction("gamma", gamma), bool(prioritized)
        self.alpha, self.beta = fraction("alpha", alpha), fraction("beta", beta)
        self._initial_beta = self.beta
        self._refuse_conflicts(observation_space)
        warn_if_algorithm_differs(self.n_steps, self.gamma)

        self._stored = Observations(
            observation_space, rows, n_envs, 2, self.compression_method, self.optimize_memory_usage
        )
        self.storage_device = storage_device
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self.actions = np.zeros((rows, n_envs, self.action_dim), action_dtype)
        self.rewards, self.dones, self.timeouts = (np.zeros((rows, n_envs), np.float32) for _ in range(3))
        self._priorities = Priorities(rows * n_envs, self.alpha) if prioritized else None
        self._chained = False  # whether any observation has been the one that ended the step before
        self._note_attributes(foreign)

    def _refuse_conflicts(self, observation_space: spaces.Space) -> None:
        if self.output_dtype not in ("raw", "float"):
            raise ValueError(f'output_dtype must be "raw" or "float", not {self.output_dtype!r}.')
        if isinstance(self, DictReplayBuffer) and not isinstance(observation_space, spaces.Dict):
            raise ValueError(
                f"{type(self).__name__} needs a Dict observation space. Use CompressedReplayBuffer."
            )
        conflicts = {
            "handle_timeout_termination=True": self.handle_timeout_termination,
            "n_steps above 1": self.n_steps > 1,
            "prioritized=True": self.prioritized,
            "Dict observations": isinstance(observation_space, spaces.Dict),
        }
        if self.optimize_memory_usage and (found := [name for name, holds in conflicts.items() if holds]):
            raise ValueError(
                f"optimize_memory_usage=True overwrites terminal observations, so it cannot be combined with "
                f"{' or '.join(found)}. Leave it out: this buffer already stores each frame once."
            )

    @property
    def observations(self) -> Any:  # type: ignore[override]
        return self._stored.each(partial(as_array, side=OBS, writable=self._mirrors is None))

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        return self._stored.each(partial(as_array, side=NEXT, writable=self._mirrors is None))

    @property
    def gaps(self) -> np.ndarray:
        """Of shape `(rows, n_envs)`: where a transition is known to be followed by an unrelated one."""
        return np.signbit(self.timeouts)

    def memory_report(self) -> dict[str, int]:
        return super().memory_report() | ({"priorities": self._priorities.nbytes} if self._priorities else {})

    def _checked(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> tuple[Any, ...]:
        stored, row = self._stored, (self.n_envs,)
        checked = (
            stored.check("obs", obs),
            stored.check("next_obs", next_obs),
            checks.column("action", action, (self.n_envs, self.action_dim), self.actions.dtype),
            checks.column("reward", reward, row, _FLOAT),
            checks.column("done", done, row, _FLOAT),
        )
        if self.pos != stored.stores[0].count % self.buffer_size:
            raise ValueError(
                "`pos` was changed from outside, but rows can only be added in order. Use reset()."
            )
        if not self.handle_timeout_termination:
            return *checked, 0
        try:
            timeouts = [bool(info.get("TimeLimit.truncated")) for info in infos]
        except (AttributeError, TypeError):
            timeouts = []
        if len(timeouts) != self.n_envs:
            raise ValueError(
                f"infos must be a list with one dict for each environment, and n_envs={self.n_envs}."
            )
        return *checked, timeouts

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any]) -> None:
        """Store one step of every environment. A step that is refused changes nothing."""
        obs, next_obs, action, reward, done, timeouts = self._checked(
            obs, next_obs, action, reward, done, infos
        )
        pos = self.pos
        self._stored.add(obs, next_obs)
        if self.n_steps > 1 and (pos or self.full):
            # Observations that never chain at all say nothing about where episodes break off.
            follows = self._stored.follows()
            self._chained = self._chained or bool(follows.any())
            if self._chained and not follows.all():
                self._mark_gaps(~follows)
        self.actions[pos], self.rewards[pos], self.dones[pos], self.timeouts[pos] = (
            action,
            reward,
            done,
            timeouts,
        )
        if self._priorities:
            self._priorities.add(self.n_envs)
        self.pos = (pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _mark_gaps(self, envs: np.ndarray | bool) -> None:
        newest = self.pos - 1
        self.timeouts[newest, envs & (self.dones[newest] == 0) & (self.timeouts[newest] == 0)] = nstep.GAP

    def mark_gap(self) -> None:
        """Say that what is added next does not follow on from the newest row. n-step returns stop there."""
        if self.size():
            self._mark_gaps(True)

    def reset(self) -> None:
        super().reset()
        self._clear_observations()
        self._chained = False
        for name in COLUMNS:
            setattr(self, name, np.zeros(getattr(self, name).shape, getattr(self, name).dtype))
        if self._priorities:
            self._priorities.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        if not self.size():
            raise ValueError("The buffer is empty, so there is nothing to sample. Add transitions first.")
        if self._priorities:
            slots, envs, indices, weights = self._priorities.draw(batch_size, self.beta, self.n_envs)
            batch = self._batch(slots, envs, env)
            tensor = tensors.converter(self.device, self._mirrors is not None)
            return PrioritizedSamples(*batch, tensor(weights), indices)  # type: ignore[call-arg]
        slots = uniform.draw_slots(
            batch_size, self.buffer_size, self.pos, self.full, self.optimize_memory_usage
        )
        if type(self)._get_samples is not CompressedReplayBuffer._get_samples:  # a subclass has its own
            return self._get_samples(slots, env)
        return self._batch(slots, uniform.below(self.n_envs, batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        slots = np.asarray(batch_inds).astype(np.int64, casting="same_kind").ravel()
        return self._batch(slots, uniform.below(self.n_envs, len(slots)), env)

    def _batch(self, slots: np.ndarray, envs: np.ndarray, env: VecNormalize | None) -> Any:
        rewards, last_slots, dones, discounts = nstep.outcomes(
            slots,
            envs,
            (self.pos - 1) % self.buffer_size,
            (self.rewards, self.dones, self.timeouts),
            self.n_steps,
            self.gamma,
            None if env is None else partial(self._normalize_reward, env=env),
        )
        tensor = tensors.converter(self.device, self._mirrors is not None)
        if self._mirrors is not None and leaves_observations(env):
            obs, next_obs = self._decode([slots, last_slots], envs)
        else:
            obs, next_obs = self._stored.read_pair(slots, last_slots, envs)
            if env is not None:
                obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            obs, next_obs = tensors.inputs(obs, tensor), tensors.inputs(next_obs, tensor)
        if self.normalize_images or self.output_dtype == "float":
            obs, next_obs = (compat.as_floats(each, self.normalize_images) for each in (obs, next_obs))
        samples = ReplayBufferSamples if self._stored.keys is None else DictReplayBufferSamples
        actions, factors = tensor(self.actions[slots, envs]), tensor(discounts) if self.n_steps > 1 else None
        return samples(obs, actions, next_obs, tensor(dones), tensor(rewards), factors)

    def update_priorities(self, indices: ArrayLike | th.Tensor, priorities: ArrayLike | th.Tensor) -> None:
        """Give new priorities, usually absolute TD errors, to the transitions of a batch's `indices`.

        A transition that has been overwritten since it was sampled is passed over.
        """
        if not self._priorities:
            raise ValueError("This buffer has no priorities. Build it with prioritized=True.")
        self._priorities.update(checks.numeric("indices", indices), checks.numeric("priorities", priorities))

    def anneal_beta(self, progress: float) -> None:
        """Move `beta` in a line from its first value, at `progress` 0, to 1 at `progress` 1."""
        self.beta = self._initial_beta + (1 - self._initial_beta) * fraction("progress", progress)

    def reconstruct_obs(self, idx: int, env_idx: int) -> Any:
        return self._stored.each(lambda store: np.array(as_array(store, OBS)[idx, env_idx]))

    def reconstruct_nextobs(self, idx: int, env_idx: int) -> Any:
        return self._stored.each(lambda store: np.array(as_array(store, NEXT)[idx, env_idx]))


class CompressedDictReplayBuffer(CompressedReplayBuffer, DictReplayBuffer):  # type: ignore[misc, override]
    """SB3's `DictReplayBuffer`, with each key stored in the way that suits it."""

    KIND = "dict_replay"
