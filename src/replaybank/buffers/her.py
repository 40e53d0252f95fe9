"""Hindsight experience replay. SB3's own code picks the goals and builds the batches, through our views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy
from stable_baselines3.her.her_replay_buffer import HerReplayBuffer

from replaybank import _attributes, _saved
from replaybank._arguments import whole_number
from replaybank.bank.owners.rows import Rows
from replaybank.buffers.replay import CompressedDictReplayBuffer
from replaybank.device import tensors
from replaybank.disk import tagged_json
from replaybank.schema.lenient import refuse_infos
from replaybank.storage import circular
from replaybank.storage.interrupts import run_to_completion

_ONE_STEP_ONLY = (
    "HER gives each sampled step a new goal and reward, so neither n-step returns nor stored priorities "
    "would apply to it. Leave out n_steps and prioritized."
)

_EPISODE_COLUMNS = ("ep_start", "ep_length")
_MAX_INFOS = 1 << 24  # their slots, unlike the other arrays, take memory before they are written


class CompressedHerReplayBuffer(HerReplayBuffer, CompressedDictReplayBuffer):  # type: ignore[override]
    """SB3's `HerReplayBuffer` with compressed observations. From the same seed it gives the same samples.

    It has the members of `CompressedReplayBuffer`. One that was loaded needs `set_env(env)` before it can
    sample, which `load_replay_buffer` does for you.

    :param buffer_size: the most transitions to hold, over all environments
    :param observation_space: a `Dict` with the keys `achieved_goal` and `desired_goal`
    :param action_space: of one environment
    :param env: the vector whose `compute_reward` gives the rewards for new goals
    :param device: where the sampled tensors go
    :param n_envs: the number of environments in each `add`
    :param optimize_memory_usage: must be False, as in SB3
    :param handle_timeout_termination: do not count a time limit as `done` in samples
    :param n_sampled_goal: the number of relabelled transitions in a batch for each real one
    :param goal_selection_strategy: `"future"`, `"final"` or `"episode"`
    :param copy_info_dict: keep each step's info, and pass it to `compute_reward`
    :param options: other arguments of `CompressedReplayBuffer`, except `n_steps`, `prioritized` and
        `storage_device`
    :raises ValueError: if the space has no goals, or an argument is out of range

    Example::

        model = DQN("MultiInputPolicy", BitFlippingEnv(8), replay_buffer_class=CompressedHerReplayBuffer)
    """

    KIND = "her"
    _WHY_HOST_ONLY = "HER computes each batch's rewards from its goals, in NumPy on the host"

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv | None,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        added = set(vars(self))
        if options.get("n_steps") not in (None, 1) or options.get("prioritized"):
            raise ValueError(_ONE_STEP_ONLY)
        if not {"achieved_goal", "desired_goal"} <= set(getattr(observation_space, "spaces", ())):
            raise ValueError(
                "HER needs a Dict observation space with the keys achieved_goal and desired_goal."
            )
        if not isinstance(goal_selection_strategy, GoalSelectionStrategy):
            if str(goal_selection_strategy).lower() not in KEY_TO_GOAL_STRATEGY:
                raise ValueError(
                    f"goal_selection_strategy must be one of {list(KEY_TO_GOAL_STRATEGY)}, "
                    f"not {goal_selection_strategy!r}."
                )
            goal_selection_strategy = KEY_TO_GOAL_STRATEGY[goal_selection_strategy.lower()]
        # SB3's __init__ is skipped because it builds a dict for every slot, used or not.
        CompressedDictReplayBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs,
            optimize_memory_usage, handle_timeout_termination, **options,
        )  # fmt: skip
        self.env = env
        self.copy_info_dict = bool(copy_info_dict)
        self.goal_selection_strategy = goal_selection_strategy
        self.n_sampled_goal = whole_number("n_sampled_goal", n_sampled_goal, 0, 1 << 31)
        self.her_ratio = 1 - (1.0 / (self.n_sampled_goal + 1))
        self._forget_episodes()
        _attributes.note_own(self, added)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "n_steps" and value != 1:
            raise ValueError(_ONE_STEP_ONLY)
        super().__setattr__(name, value)

    def _forget_episodes(self) -> None:
        shape = self.buffer_size, self.n_envs
        self.ep_start = np.zeros(shape, np.int64)
        self.ep_length = np.zeros(shape, np.int64)
        self._current_ep_start = np.zeros(self.n_envs, np.int64)
        if self.copy_info_dict and self.buffer_size * self.n_envs > _MAX_INFOS:
            raise ValueError(f"copy_info_dict=True allows a buffer_size of at most {_MAX_INFOS:,}.")
        empty = np.broadcast_to(np.array({}), shape)
        self.infos = empty.copy() if self.copy_info_dict else empty

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any]) -> None:
        """Store one step of every environment, whole or not at all."""
        if self.copy_info_dict and (isinstance(infos, dict) or len(infos) != self.n_envs):
            refuse_infos(infos, self.n_envs)
        rows = self._rows
        with rows.writing, rows.lock:
            step = self._checked(obs, next_obs, action, reward, done, infos)
            count = rows.count
            pos = self.pos
            before = (
                self.ep_start[pos] + self.ep_length[pos],
                self.ep_length[pos] > 0,
                self._current_ep_start.copy(),
            )
            try:
                rows.add(step)
                self._record_episodes(pos, *before, step.columns[2], infos)
            except BaseException:
                if rows.count != count:
                    run_to_completion(self._record_episodes, pos, *before, step.columns[2], infos)
                raise

    def _record_episodes(
        self,
        pos: int,
        ends: np.ndarray,
        replaced: np.ndarray,
        starts: np.ndarray,
        done: np.ndarray,
        infos: Any,
    ) -> None:
        """Keep SB3's records of episodes for the step just stored in row `pos`. It is safe to repeat."""
        for env in np.flatnonzero(replaced):  # an episode that loses a step can no longer be sampled
            self.ep_length[np.arange(pos, ends[env]) % self.buffer_size, env] = 0
        self.ep_start[pos] = self._current_ep_start[:] = starts
        if self.copy_info_dict:
            self.infos[pos] = infos
        for env in np.flatnonzero(done):
            self._compute_episode_length(int(env))

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # type: ignore[override]
        if self.env is None:
            raise ValueError("HER needs the environment to compute rewards. Call set_env(env) after loading.")
        with self._rows.lock:
            batch = super().sample(self._rows.batch_size(batch_size), env)
        if not (self.normalize_images or self.output_dtype == "float"):
            return batch
        obs, next_obs = tensors.as_floats(
            (batch.observations, batch.next_observations), self.normalize_images
        )
        return batch._replace(observations=obs, next_observations=next_obs)

    def mark_gap(self) -> None:
        """End the episodes in progress here, so that none takes a goal from what is added next."""
        super().mark_gap()
        for env in np.flatnonzero(self._current_ep_start != self.pos):
            self._compute_episode_length(int(env))

    def reset(self) -> None:
        super().reset()
        self._forget_episodes()

    def memory_report(self) -> dict[str, int]:
        report = super().memory_report()
        if self.copy_info_dict:
            report["infos"] = self.infos.nbytes + tagged_json.nbytes(self._written_infos())
        return report

    def _written_infos(self) -> list[Any]:
        return self.infos[: self.size()].ravel().tolist() if self.copy_info_dict else []

    def _state(self, for_pickle: bool = False) -> _saved.State:
        her = {
            "n_sampled_goal": self.n_sampled_goal,
            "goal_selection_strategy": self.goal_selection_strategy.name.lower(),
            "copy_info_dict": self.copy_info_dict,
            "current_ep_start": self._current_ep_start,
            "infos": self._written_infos() if for_pickle else tagged_json.encode(self._written_infos()),
        }
        return (
            super()._state() | her | {name: getattr(self, name)[: self.size()] for name in _EPISODE_COLUMNS}
        )

    def _rebuild(self, state: _saved.State, arguments: dict[str, Any]) -> None:
        kinds = {"n_sampled_goal": int, "goal_selection_strategy": str, "copy_info_dict": bool}
        her = {name: _saved.field(state, name, kind) for name, kind in kinds.items()}
        CompressedHerReplayBuffer.__init__(self, env=None, **arguments, **her)

    def _restore(self, state: _saved.State, device: th.device, rows: Rows | None = None) -> None:
        super()._restore(state, device, rows)
        size = self.size()
        for name in _EPISODE_COLUMNS:
            setattr(self, name, circular.restored(state, name, getattr(self, name), size))
        self._current_ep_start = _saved.array(state, "current_ep_start", np.int64, self.n_envs)
        starts = self.ep_start[:size]
        lengths = self.ep_length[:size]
        inside = all(((x >= 0) & (x <= size)).all() for x in (starts, lengths, self._current_ep_start))
        inside &= bool(self.full or (starts + lengths <= size).all())
        inside &= bool((self._current_ep_start < self.buffer_size).all())
        _saved.expect(inside, "an episode lies outside the buffer")
        if self.copy_info_dict:
            infos = state.get("infos")
            if not isinstance(infos, list):
                infos = tagged_json.decode(_saved.array(state, "infos", np.uint8, None))
            valid = len(infos) == size * self.n_envs and all(isinstance(info, dict) for info in infos)
            _saved.expect(valid, "the info dicts do not match the transitions")
            self.infos.reshape(-1)[: len(infos)] = infos

    __getstate__ = CompressedDictReplayBuffer.__getstate__
    __setstate__ = CompressedDictReplayBuffer.__setstate__
