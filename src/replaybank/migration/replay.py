"""Turning one of SB3's replay buffers into ours."""

import copy
import os
import pickle
from operator import itemgetter
from typing import Any

import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.her import HerReplayBuffer
from tqdm import tqdm

from replaybank.buffers.her import CompressedHerReplayBuffer
from replaybank.buffers.internals import rows_of
from replaybank.buffers.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
from replaybank.schema import action_scales
from replaybank.schema.tree import mapped

# Our class for each of SB3's, and the arguments that it takes over beyond the common ones.
_CLASSES: dict[type, tuple[type[CompressedReplayBuffer], tuple[str, ...]]] = {
    ReplayBuffer: (CompressedReplayBuffer, ()),
    DictReplayBuffer: (CompressedDictReplayBuffer, ()),
    NStepReplayBuffer: (CompressedReplayBuffer, ("n_steps", "gamma")),
    HerReplayBuffer: (
        CompressedHerReplayBuffer,
        ("env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"),
    ),
}
_COMMON = "observation_space", "action_space", "n_envs", "optimize_memory_usage", "handle_timeout_termination"


def from_sb3(
    source: ReplayBuffer | str | os.PathLike[str], *, device: th.device | str | None = None, **options: Any
) -> CompressedReplayBuffer:
    """A compressed copy of an SB3 replay buffer, which draws the same samples from the same seed.

    The size, the spaces and SB3's own options are the source's, and all of it is in memory meanwhile. A
    subclass is refused, since the copy would lose its behaviour. A HER buffer from a file needs
    `set_env(env)` before it can sample.

    :param source: a `ReplayBuffer`, `DictReplayBuffer`, `NStepReplayBuffer` or `HerReplayBuffer`, which is
        left as it is, or the path of one that `save_replay_buffer` wrote. **That file is a pickle, and
        opening a pickle runs code from it. Pass only files that you trust.**
    :param device: where samples go; by default, where the source's did
    :param options: further arguments of our buffer, such as `prioritized=True` or `n_steps=3`. Continuous
        actions are taken to be scaled to [-1, 1], as SB3's models store them, unless one lies outside. For a
        source that was filled with the environment's own, give `scaled_actions=False`.
    :returns: a new buffer, of our class for the source's
    :raises ValueError: if the source is of another class, or an option contradicts it

    Example::

        model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1000).learn(100)
        model.replay_buffer = from_sb3(model.replay_buffer)
    """
    if isinstance(source, str | os.PathLike):
        source = _unpickled(os.fspath(source))
    if type(source) not in _CLASSES:
        raise ValueError(
            f"from_sb3 converts SB3's {', '.join(cls.__name__ for cls in _CLASSES)}, not a "
            f"{type(source).__name__}. For a subclass, build our buffer and `add` its transitions."
        )
    if fixed := sorted(options.keys() & {"buffer_size", "copy_info_dict", *_COMMON}):
        raise ValueError(f"The source decides {' and '.join(fixed)}. Leave that out of the call to from_sb3.")
    if source.optimize_memory_usage and (
        options.get("prioritized") or options.get("n_steps") not in (None, 1)
    ):
        raise ValueError(
            "The source was filled with optimize_memory_usage=True and has lost its terminal observations, "
            "so it can take neither n_steps nor prioritized. Convert it without them."
        )
    cls, particular = _CLASSES[type(source)]
    inherited = {name: getattr(source, name) for name in _COMMON + particular}
    # SB3's models fill its buffers, unless the actions show otherwise.
    inherited["scaled_actions"] = action_scales.may_be_scaled(source.actions) or None
    size = source.buffer_size * source.n_envs
    buffer = cls(size, device=source.device if device is None else device, **inherited | options)
    rows_of(buffer).create(lambda: _fill(source, buffer))
    return buffer


def _fill(source: ReplayBuffer, buffer: CompressedReplayBuffer) -> None:
    _copy_rows(source, buffer)
    if source.full:
        rows_of(buffer).forget_starts(source.pos)
    if isinstance(buffer, HerReplayBuffer):
        for name in ("ep_start", "ep_length", "_current_ep_start", *["infos"] * buffer.copy_info_dict):
            setattr(buffer, name, copy.deepcopy(getattr(source, name)))


def _unpickled(path: str) -> ReplayBuffer:
    try:
        return load_from_pkl(path)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(
            f"{path} is not a whole pickle ({error}). Pass a file that save_replay_buffer wrote; "
            "replaybank.load opens snapshots."
        ) from error


def _copy_rows(source: ReplayBuffer, buffer: CompressedReplayBuffer) -> None:
    """Rows can only be added in order from slot 0, and each must end up in the slot that it had.

    So a ring that has wrapped is added once in full, and then again up to `pos`. The first copies of the
    newest rows are only placeholders.
    """
    rows = source.buffer_size
    count = source.pos + rows * source.full
    for number in tqdm(range(count), desc="Converting", unit="row", disable=None, leave=False):
        slot = number % rows
        if source.optimize_memory_usage:
            next_obs = mapped(itemgetter((slot + 1) % rows), source.observations)
        else:
            next_obs = mapped(itemgetter(slot), source.next_observations)
        infos = [{"TimeLimit.truncated": timeout} for timeout in source.timeouts[slot]]
        columns = source.actions[slot], source.rewards[slot], source.dones[slot]
        # Not HER's own `add`: its episode records are copied whole.
        CompressedReplayBuffer.add(
            buffer, mapped(itemgetter(slot), source.observations), next_obs, *columns, infos
        )
