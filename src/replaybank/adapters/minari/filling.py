"""Adding a Minari dataset to an SB3 replay buffer."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from tqdm import tqdm

from replaybank.adapters.minari import datasets, episodes
from replaybank.adapters.minari.actions import EXACT_ACTIONS, scaled
from replaybank.adapters.minari.datasets import row
from replaybank.adapters.minari.sb3 import check_buffer
from replaybank.schema.action_scales import is_scaled_by_sb3
from replaybank.schema.tree import mapped


def _stacked(observations: list[Any]) -> Any:
    return mapped(lambda *arrays: np.stack(arrays), *observations)


def _as_declared(space: Any, wanted: Any) -> Any:
    """Minari declares every `Discrete` as int64, so one that differs only in that is the buffer's own."""
    if isinstance(space, spaces.Dict) and isinstance(wanted, spaces.Dict):
        return spaces.Dict([(key, _as_declared(part, wanted.get(key))) for key, part in space.items()])
    are_discrete = isinstance(space, spaces.Discrete) and isinstance(wanted, spaces.Discrete)
    return wanted if are_discrete and (space.n, space.start) == (wanted.n, wanted.start) else space


def _must_scale(buffer: Any, scale_actions: bool | None) -> bool:
    if not is_scaled_by_sb3(buffer.action_space):
        return False
    held = getattr(buffer, "scaled_actions", None)
    if scale_actions is None:
        return held is not False
    if held is not None and held != bool(scale_actions):
        raise ValueError(
            f"The buffer has scaled_actions={held}, so scale_actions={scale_actions} would mix two scales. "
            "Leave scale_actions out."
        )
    return bool(scale_actions)


def fill_buffer(
    buffer: Any, dataset: Any, *, scale_actions: bool | None = None, drop_remainder: bool = False
) -> int:
    """Add a dataset's transitions to a replay buffer, as SB3 would have stored them.

    With several environments, the steps are cut into one equal run for each. An episode that is cut, or that
    was never finished, ends as a timeout.

    Rewards and float64 actions become float32, and channel-last images are transposed for a channel-first
    buffer. Actions that are integers are never scaled, and the bounds must be the buffer's. Only a HER buffer
    with `copy_info_dict=True` keeps the infos.

    :param buffer: a replay buffer, ours or SB3's
    :param dataset: a `MinariDataset`, or the id of one on this machine. Nothing is downloaded.
    :param scale_actions: store bounded `Box` actions scaled to [-1, 1], which is what SB3 trains on. By
        default they are, unless the buffer has `scaled_actions=False`.
    :param drop_remainder: leave out the last steps if they are too few to give one to each environment
    :returns: the number of transitions added
    :raises ValueError: if the spaces do not fit, the dataset is larger than the buffer, its steps cannot
        be shared equally among the environments, or an episode is incomplete. Nothing is added.

    Example::

        export_dataset(bank, "cartpole/random-v0")
        assert fill_buffer(model.replay_buffer, "cartpole/random-v0") == len(bank)
    """
    from replaybank.collection.action_scale import check_actions, note_scale
    from replaybank.collection.replay_sink import ReplaySink
    from replaybank.collection.step import Step

    check_buffer(buffer, "For a Bank, use import_dataset.")
    dataset = datasets.opened(dataset)
    n_envs = buffer.n_envs
    space = _as_declared(dataset.action_space, buffer.action_space)
    observed = _as_declared(dataset.observation_space, buffer.observation_space)
    sink = ReplaySink(buffer, n_envs, observed, None)
    check_actions(space, buffer)
    scale = _must_scale(buffer, scale_actions)
    rows, spare = divmod(dataset.total_steps, n_envs)
    if rows > buffer.buffer_size:
        raise ValueError(
            f"The dataset has {dataset.total_steps:,} steps, but the buffer holds {sink.capacity:,}. "
            "Build a larger buffer, or pass part of the dataset, from its filter_episodes."
        )
    if spare and not drop_remainder:
        raise ValueError(
            f"A buffer with n_envs={n_envs} takes {n_envs} steps at a time, so it cannot hold the last "
            f"{spare} of the dataset's {dataset.total_steps:,}. Pass drop_remainder=True to leave them out, "
            "or use a buffer with n_envs=1."
        )
    with_infos = getattr(buffer, "copy_info_dict", False)
    # A buffer cannot take steps back, so every episode is read once before any is added.
    checked = episodes.checked(dataset, observed, with_infos)
    for _ in tqdm(checked, "Checking", len(dataset), leave=False, disable=None, unit="episode"):
        pass
    note_scale(buffer, scale)
    starts = np.cumsum([0, *episodes.lengths(dataset)])
    runs = [_run(dataset, starts, env * rows, rows, scale, with_infos) for env in range(n_envs)]
    for steps in tqdm(zip(*runs, strict=True), "Importing", rows, leave=False, disable=None, unit="row"):
        obs, next_obs, actions, rewards, dones, infos = map(list, zip(*steps, strict=True))
        ended = np.array(dones)
        unscored = np.full(n_envs, np.nan)
        sides = _stacked(obs), _stacked(next_obs)
        sink.write(Step(*sides, np.stack(actions), np.array(rewards), ended, infos, ended, unscored))
    sink.end_run()
    return int(rows * n_envs)


def _run(
    dataset: Any, starts: np.ndarray, first: int, count: int, scale: bool, with_infos: bool
) -> Iterator[tuple[Any, ...]]:
    """`count` of the dataset's transitions from the `first` on. One episode is in memory at a time."""
    for number, (start, stop) in enumerate(pairwise(starts)):
        steps = range(max(first, start) - start, min(first + count, stop) - start)
        if not steps:
            continue
        episode = dataset[number]
        infos = dict(episode.infos or {})
        actions = episode.actions
        exact = infos.pop(EXACT_ACTIONS, None)
        if scale:
            actions = scaled(actions, dataset.action_space, exact)
        for t in steps:
            terminated = bool(episode.terminations[t])
            done = terminated or bool(episode.truncations[t]) or t == steps[-1]
            # Counted from the end, since infos may or may not begin with the reset's.
            info = row(infos, t - len(actions)) if with_infos else {}
            info["TimeLimit.truncated"] = done and not terminated
            sides = row(episode.observations, t), row(episode.observations, t + 1)
            yield *sides, actions[t], episode.rewards[t], done, info
