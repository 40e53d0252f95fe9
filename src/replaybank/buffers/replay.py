"""The replay buffers: SB3's classes, as shells over a bank."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer, DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from replaybank import _arguments, _attributes, _saved
from replaybank._class_only import class_only
from replaybank.bank.bank import Bank
from replaybank.bank.internals import Internals, Summary
from replaybank.bank.owners.rows import GAMMA, Rows
from replaybank.bank.writing.target import Steps, new_steps
from replaybank.buffers import calling_model, from_bank, options, samples
from replaybank.buffers.arrays import Sb3Arrays
from replaybank.buffers.observations import Sb3Observations
from replaybank.buffers.samples import PrioritizedSamples
from replaybank.device import tensors
from replaybank.legacy import states
from replaybank.sampling import n_step
from replaybank.schema import action_scales, lenient
from replaybank.schema.compression import parse_method
from replaybank.schema.schema import MAX_ENVS, MAX_TRANSITIONS, Schema
from replaybank.storage.base import NEXT, OBS
from replaybank.storage.piece import detached

_TIME_LIMIT = "TimeLimit.truncated"


def _sb3_array(name: str) -> Any:
    return property(
        lambda self: self._arrays.get(name),
        lambda self, value: self._arrays.set(name, value),
        doc=f"SB3's `{name}` array, which can be written to. It is made when it is first read.",
    )


class CompressedReplayBuffer(_attributes.Measured, ReplayBuffer):
    """SB3's `ReplayBuffer` with compressed observations. From the same seed it gives the same samples.

    The arguments up to `handle_timeout_termination` are SB3's, and an algorithm passes them itself. Give the
    others in `replay_buffer_kwargs`. Those from `dtypes` to `output_dtype` are for programs written for
    sb3-extra-buffers.

    :param buffer_size: the most transitions to hold, over all environments
    :param observation_space: of one environment
    :param action_space: of one environment
    :param device: where the sampled tensors go
    :param n_envs: the number of environments in each `add`
    :param optimize_memory_usage: sample as SB3 does with this option. It is not needed for images, whose
        frames are stored once anyway.
    :param handle_timeout_termination: do not count a time limit as `done` in samples
    :param dtypes: has no effect
    :param normalize_images: sample observations as float32, divided by 255
    :param compression_method: leave it out. `"none"` keeps plain arrays, and `"zstd"` uses only zstd.
    :param compression_kwargs: `compresslevel` sets the level of `"zstd"`
    :param decompression_kwargs: has no effect
    :param output_dtype: `"float"` samples observations as float32
    :param n_steps: sum up to this many rewards before bootstrapping; by default, the `n_steps` of the model
        that builds the buffer, or else 1
    :param gamma: the discount in that sum; by default, that model's. A buffer that no model built has 0.99
        until a model trains on its sums.
    :param prioritized: draw transitions in proportion to `priority ** alpha`
    :param alpha: the exponent of the priorities, from 0 to 1
    :param beta: the exponent of the importance weights, from 0 to 1
    :param storage_device: keep a copy of the observations on this torch device, and decode batches there
    :param threads: the most threads that one batch may use; by default, up to 8 of the process's cores
    :param directory: keep the observations on disk, in this folder, which must be new or empty at the first
        `add`
    :param scaled_actions: whether continuous actions are added scaled to [-1, 1], as SB3's models add them,
        or as the environment took them. Only a buffer that is filled by hand has to be told. It changes no
        sample: `bank` and exports need it to give the environment's actions.
    :param normalize: scale the importance weights so that the largest is 1 in the `"batch"`, or in the whole
        `"buffer"`
    :raises ValueError: if an argument is out of range, or two of them cannot be combined

    Example::

        model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=CompressedReplayBuffer)
        buffer = model.learn(100).replay_buffer
    """

    KIND: ClassVar[str] = "replay"
    _WHY_HOST_ONLY: ClassVar[str | None] = None
    actions, rewards, dones, timeouts = map(_sb3_array, ("actions", "rewards", "dones", "timeouts"))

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
        n_steps: int | None = None,
        gamma: float | None = None,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        storage_device: th.device | str | None = None,
        threads: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        scaled_actions: bool | None = None,
        normalize: Literal["batch", "buffer"] = "batch",
    ) -> None:
        vars(self).pop("_bank", None)
        added = set(vars(self))
        n_envs = _arguments.whole_number("n_envs", n_envs, 1, MAX_ENVS)
        rows = max(_arguments.size("buffer_size", buffer_size, 1, MAX_TRANSITIONS) // n_envs, 1)
        self.optimize_memory_usage = bool(optimize_memory_usage)
        self.handle_timeout_termination = bool(handle_timeout_termination)
        self.normalize_images = bool(normalize_images)
        self.output_dtype = output_dtype
        self.compression_method = method = parse_method(compression_method, compression_kwargs)
        model = calling_model.building()
        self.n_steps = getattr(model, "n_steps", 1) if n_steps is None else n_steps
        self.gamma = getattr(model, "gamma", GAMMA) if gamma is None else gamma
        self._awaits_gamma = gamma is None and model is None
        if scaled_actions is None and model is not None:
            scaled_actions = True
        self.prioritized = bool(prioritized)
        self.alpha = alpha
        self.beta = beta
        self.normalize = normalize
        self._initial_beta = self.beta
        options.refuse_conflicts(self, observation_space)
        lenient.refuse_other_spaces(observation_space)
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)

        schema = Schema(rows * n_envs, observation_space, action_space, n_envs, compression=method)
        # The folder is claimed at the first add, since `DQN.load` builds a buffer that it may never use.
        exponent = self.alpha if prioritized else None
        self._hold(Rows.new(schema, exponent, directory, self.optimize_memory_usage))
        self.threads = threads
        self.scaled_actions = scaled_actions
        self.storage_device = storage_device
        _attributes.note_own(self, added)

    def _hold(self, rows: Rows) -> None:
        rows.gamma = self.gamma
        rows.options.update({name: getattr(self, name) for name in options.INHERITED if name in vars(self)})
        action_dtype = np.dtype(self._maybe_cast_dtype(rows.schema.action_space.dtype))
        self._rows = rows
        self._stored = Sb3Observations(rows.frames)
        self._arrays = Sb3Arrays(rows, self._stored, self.action_dim, action_dtype)
        self._claimed: dict[str, Any] = {}  # a `pos` or `full` that was set from outside
        self._drawn: Any = None  # the rows and environments drawn by priority, for a subclass
        self._bank = rows.own(type(self).__name__, self._state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in options.CHECKS:
            value = options.CHECKS[name](name, value)
        if "_bank" in vars(self):
            if name == "directory" or (name in options.FIXED and value != getattr(self, name)):
                raise ValueError(
                    f"{name} cannot be changed once the buffer is built. "
                    f"{type(self).__name__}.from_bank(buffer.bank, {name}=...) makes a buffer with another."
                )
            if name in ("n_steps", "handle_timeout_termination"):
                options.refuse_conflicts(self, self.observation_space, **{name: value})
            if name == "gamma":
                self._rows.gamma = value
                self._awaits_gamma = False
            if name == "alpha":
                self._rows.set_alpha(value)
            if name in options.INHERITED:
                self._rows.options[name] = value
        super().__setattr__(name, value)
        if name in options.CHECKS and "_bank" in vars(self) and self._rows.writer:
            self._rows.writer.note_option()

    def _claim(self, name: str, value: Any) -> None:
        if "_bank" in vars(self):
            self._claimed.pop(name, None)
            if value != getattr(self, name):
                self._claimed[name] = value

    @property
    def pos(self) -> int:
        """The row that the next step goes into, as in SB3."""
        return self._claimed.get("pos", self._rows.count // self.n_envs % self.buffer_size)

    @pos.setter
    def pos(self, pos: int) -> None:
        self._claim("pos", pos)

    @property
    def full(self) -> bool:
        """Whether every row has been written, as in SB3."""
        return self._claimed.get("full", self._rows.count >= self._rows.schema.capacity)

    @full.setter
    def full(self, full: bool) -> None:
        self._claim("full", full)

    @property
    def bank(self) -> Bank:
        """The same transitions as a `Bank`, for reading. It gives actions as the environment took them."""
        return self._bank

    @property
    def scaled_actions(self) -> bool | None:
        """Whether its actions are scaled to [-1, 1] from other bounds; None if unknown. It can be set."""
        scale = self._rows.action_scale
        return None if scale == action_scales.UNKNOWN else scale == action_scales.SB3

    @scaled_actions.setter
    def scaled_actions(self, are_scaled: bool | None) -> None:
        self._rows.action_scale = action_scales.of_buffer(self.action_space, are_scaled)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """Indexes like SB3's array, and decodes only what is asked for. If compressed, it is read-only."""
        return self._stored.each(lambda part: part.as_array(OBS))

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """The same as `observations`, for the observation after each step."""
        return self._stored.each(lambda part: part.as_array(NEXT))

    @property
    def gaps(self) -> np.ndarray:
        """Of shape `(rows, n_envs)`: where an episode was left with no `done`, as by a reset."""
        return self._rows.gaps().reshape(-1, self.n_envs)

    @property
    def storage_device(self) -> th.device | None:
        """Where batches are decoded; `None` is the host. It can be changed at any time."""
        return self._stored.device

    @storage_device.setter
    def storage_device(self, device: th.device | str | None) -> None:
        self._stored.place(options.storage_device(self, device))
        self._rows.options["storage_device"] = self._stored.device

    @property
    def threads(self) -> int:
        """The most threads that one batch may use. It can be set, and no result depends on it."""
        return self._bank.threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._bank.threads = threads

    def _stored_memory(self) -> dict[str, int]:
        return self._stored.memory()

    def _stored_plain_bytes(self) -> int:
        observations = self._rows.frames.plain_bytes // (2 if self.optimize_memory_usage else 1)
        return observations + self._arrays.plain_bytes

    def _settle_claims(self) -> None:
        if self.pos or self.full or "pos" in self._claimed:
            raise ValueError(
                "`pos` or `full` was changed from outside, but rows are added in order. Use reset()."
            )
        self.reset()

    def _checked(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> Steps:
        arrays = self._arrays
        stored = self._stored
        rows = self._rows
        n_envs = self.n_envs
        if self._claimed:
            self._settle_claims()
        if not rows.frames.count and self.scaled_actions is None and calling_model.adding():
            self.scaled_actions = True
        if stored.is_flat:
            given = [obs, next_obs, reward, action, done]
        else:
            given = [*stored.split("obs", obs), *stored.split("next_obs", next_obs), reward, action, done]
        sides, columns, _ = arrays.check(given, (n_envs,))
        timeouts = arrays.no_timeouts
        if self.handle_timeout_termination:
            try:
                for info in infos:
                    if info.get(_TIME_LIMIT):
                        timeouts = [bool(each.get(_TIME_LIMIT)) for each in infos]
                        break
                if len(infos) != n_envs:
                    lenient.refuse_infos(infos, n_envs)
            except (AttributeError, TypeError):
                lenient.refuse_infos(infos, n_envs)
        ends = arrays.no_ends
        if timeouts is not arrays.no_timeouts or arrays.wide or columns[2].tobytes() != arrays.none_done:
            ends = arrays.ends(columns[2], timeouts)
            columns.append(timeouts)
        return new_steps(rows.everyone, sides, columns, ends)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any]) -> None:
        """Store one step of every environment, whole or not at all. Each argument has `n_envs` entries.

        :param obs: the observations that the actions were chosen for
        :param next_obs: the next observations; where an episode ended, its last
        :param action: the actions, scaled to [-1, 1] if they are continuous
        :param reward: the rewards
        :param done: whether each episode ended, for any reason
        :param infos: a list of dicts, which is read for `"TimeLimit.truncated"`
        :raises ValueError: for a wrong shape, or a value that its space cannot hold
        """
        self._rows.add(self._checked(obs, next_obs, action, reward, done, infos))

    def mark_gap(self) -> None:
        """Say that the next step added does not continue the newest one. n-step returns stop there."""
        self._rows.cut()

    def reset(self) -> None:
        """Empty the buffer, and free the memory of its observations."""
        self._rows.frames.clear()
        self._claimed.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw a batch from NumPy's global generator, as SB3 does.

        :param batch_size: the number of transitions
        :param env: a `VecNormalize` to apply to the observations and rewards
        :returns: SB3's samples; with `prioritized=True`, they also have `weights` and `indices`
        :raises ValueError: if the buffer is empty, or `batch_size` is out of range

        Example::

            assert buffer.sample(32).observations.shape == (32, 4)
        """
        rows = self._rows
        priorities = rows.priorities
        is_valid = type(batch_size) is int and 0 <= batch_size <= rows.max_batch
        size = batch_size if is_valid else rows.batch_size(batch_size)
        is_overridden = type(self)._get_samples is not CompressedReplayBuffer._get_samples
        with rows.lock:
            if not (self.size() if self._claimed and priorities is None else rows.count):
                raise ValueError("The buffer is empty, so there is nothing to sample. Add transitions first.")
            if priorities is None:
                chosen = rows.draw_rows(self, size)
                if is_overridden:
                    return self._get_samples(chosen, env)
                finish = self._begin(rows.numbers_in(chosen), env)
            else:
                numbers, weights = rows.draw_by_priority(size, self.beta, self.normalize == "batch")
                drawn = weights.reshape(size, 1), numbers + rows.base
                finish = (self._through_subclass if is_overridden else self._begin)(numbers, env, drawn)
        return finish()

    def _through_subclass(
        self, numbers: np.ndarray, env: VecNormalize | None, drawn: Any
    ) -> Callable[[], Any]:
        rows, envs = np.divmod(numbers % self._rows.schema.capacity, self.n_envs)
        self._drawn = rows.copy(), envs
        try:
            batch = self._get_samples(rows, env)
        finally:
            self._drawn = None
        return lambda: PrioritizedSamples(*batch, self.to_torch(drawn[0]), drawn[1])  # type: ignore[call-arg]

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        rows = np.asarray(batch_inds).astype(np.int64, casting="same_kind").ravel()
        with self._rows.lock:
            is_drawn = self._drawn is not None and np.array_equal(rows, self._drawn[0])
            finish = self._begin(self._rows.numbers_in(rows, self._drawn[1] if is_drawn else None), env)
        return finish()

    def _begin(self, numbers: np.ndarray, env: VecNormalize | None, drawn: Any = None) -> Callable[[], Any]:
        if self._awaits_gamma and self.n_steps > 1 and (model := calling_model.training()):
            self.gamma = model.gamma
        if env is None:
            follow = n_step.follower(self.n_steps, self.gamma)
        else:
            follow = n_step.normalizing_follower(
                self.n_steps, self.gamma, partial(self._normalize_reward, env=env)
            )
        rows = self._rows
        if self._arrays.wide:
            places, arrays = self._arrays.select(numbers, self.n_steps, follow)
        else:
            dtype = self._arrays.action_dtype
            places, arrays = rows.select(numbers, self.n_steps, follow, n_step.NO_LIMITS, dtype)
        frames = rows.frames
        return samples.begin(self, frames.stores, self._stored, places, arrays, env, drawn, frames.threads)

    def update_priorities(self, indices: ArrayLike | th.Tensor, priorities: ArrayLike | th.Tensor) -> None:
        """Give new priorities to stored transitions.

        :param indices: a batch's `indices`. A transition that has since been overwritten is skipped.
        :param priorities: one for each index; usually the absolute TD errors
        :raises ValueError: if the buffer has no priorities, or one is negative or NaN
        """
        self._rows.update_priorities("indices", indices, priorities, lowest=0)

    def anneal_beta(self, progress: float) -> None:
        """Increase `beta` linearly from its first value to 1.

        :param progress: from 0 at the start of training to 1 at its end
        :raises ValueError: if `progress` is outside that range
        """
        self.beta = self._initial_beta + (1 - self._initial_beta) * _arguments.fraction("progress", progress)

    def reconstruct_obs(self, idx: int, env_idx: int) -> Any:
        """Decode one observation.

        :param idx: its row
        :param env_idx: its environment
        :returns: a copy of `observations[idx, env_idx]`
        """
        return self._stored.each(lambda part: np.array(part.as_array(OBS)[idx, env_idx]))

    def reconstruct_nextobs(self, idx: int, env_idx: int) -> Any:
        """Decode one next observation.

        :param idx: its row
        :param env_idx: its environment
        :returns: a copy of `next_observations[idx, env_idx]`
        """
        return self._stored.each(lambda part: np.array(part.as_array(NEXT)[idx, env_idx]))

    def _state(self, for_pickle: bool = False) -> _saved.State:
        """Hold both of the ring's locks until its arrays have been used."""
        saved = {name: kind(getattr(self, name)) for name, kind in options.SAVED.items()}
        own = {"options": saved, "initial_beta": self._initial_beta} | self._arrays.state()
        return {"version": _saved.VERSION, "kind": self.KIND, "bank": self._rows.state()} | own

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot, which `replaybank.load` opens. A kill or a full disk leaves the old file.

        A snapshot is not a pickle, so SB3's `load_replay_buffer` cannot open it.

        :param path: the file to write or replace
        :raises OSError: if it cannot be written

        Example::

            buffer.save("cartpole.buffer")
            model.replay_buffer = replaybank.load("cartpole.buffer", model.device)
        """
        self._rows.save(self._state, path)

    @class_only
    def from_bank(cls, bank: Bank, **options: Any) -> Any:
        """Copy a bank's experience into a buffer that an SB3 model can train on.

        SB3 needs the same number of steps in every environment. So with another `n_envs`, fewer than `n_envs`
        episodes are split in two, and fewer than `n_envs` of the oldest transitions are left out, with a
        warning. Actions are scaled to [-1, 1], as SB3 stores them. Fields are left out, with a warning.

        For a bank with no capacity, the buffer by default has room for a million more transitions.

        :param bank: any bank, such as another buffer's `bank`
        :param options: any argument of the buffer. What is not given is as in the bank, and for a
            buffer's `bank`, as in that buffer. A smaller `buffer_size` keeps the newest transitions. Give the
            model's `observation_space` to turn channel-last images channel-first.
        :returns: a new buffer
        :raises ValueError: if SB3 cannot hold the bank's spaces, or the class is HER's

        Example::

            assert CompressedReplayBuffer.from_bank(buffer.bank, buffer_size=50).size() == 50
        """
        if cls.KIND == "her":
            raise ValueError(
                "HER's episode records cannot be made from a bank. Use from_sb3, or add its steps."
            )

        def prepare(source: Summary) -> tuple[Any, Rows, Callable[[Steps], Steps]]:
            buffer = cls(**from_bank.arguments(source, options))
            if "beta" not in options:
                buffer._initial_beta = source.owner_options.get("_initial_beta", buffer.beta)
            convert = partial(from_bank.with_sb3_ends, buffer.handle_timeout_termination)
            return buffer, buffer._rows, convert

        return Internals(bank).copy_to_rows(prepare)

    @class_only
    def open(cls, directory: str | os.PathLike[str], device: th.device | str = "auto") -> Any:
        """Open a buffer on disk as it was last flushed, to sample from it and add to it.

        It flushes within a few seconds of each change, when Python exits, and at `buffer.bank.flush()`.

        :param directory: the folder of a buffer that was built with `directory=`
        :param device: where the sampled tensors go
        :returns: the buffer
        :raises ValueError: if the folder holds no buffer of this class, is damaged, or already has a writer

        Example::

            CompressedReplayBuffer.from_bank(buffer.bank, directory="replay").bank.close()
            assert CompressedReplayBuffer.open("replay").size() == 100
        """
        return Rows.open(directory, None, {cls.KIND: partial(cls._restored, get_device(device))})

    def __del__(self) -> None:
        if "_bank" in vars(self) and self._rows.writer:
            self._rows.writer.drop(self._state)

    def _rebuild(self, state: _saved.State, arguments: dict[str, Any]) -> None:
        """Call our own `__init__`: that of a user's subclass may take other arguments."""
        CompressedReplayBuffer.__init__(self, **arguments)

    @classmethod
    def _restored(cls, device: th.device, state: _saved.State, rows: Rows | None = None) -> Any:
        buffer = cls.__new__(cls)
        buffer._restore(state, device, rows)
        return buffer

    def _restore(self, state: _saved.State, device: th.device, rows: Rows | None = None) -> None:
        """Become the buffer that was saved, in place of `__init__`."""
        state = states.buffer(state)
        rows = rows or Rows.restored(state)
        self._rebuild(state, options.saved(state, rows) | {"device": device})
        self._hold(rows)
        self._arrays.restore(state)
        self._initial_beta = _arguments.fraction("initial_beta", _saved.field(state, "initial_beta", float))

    def __getstate__(self) -> dict[str, Any]:
        with self._rows.writing, self._rows.lock:
            state = detached(self._state(for_pickle=True))
        devices = {"device": str(self.device)} | self._stored.pickled()
        return state | devices | {"attributes": _attributes.added(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _saved.check_version(state)
        self._restore(state, tensors.present_device(state["device"]))
        vars(self).update(state["attributes"])
        self._stored.place_again(state)


class CompressedDictReplayBuffer(CompressedReplayBuffer, DictReplayBuffer):  # type: ignore[override]
    """SB3's `DictReplayBuffer`. Each key is compressed, or not, on its own.

    It has the arguments and members of `CompressedReplayBuffer`.

    :raises ValueError: if the observation space is not a `Dict`

    Example::

        model = DQN("MultiInputPolicy", SimpleMultiObsEnv(), replay_buffer_class=CompressedDictReplayBuffer)
    """

    KIND = "dict_replay"
