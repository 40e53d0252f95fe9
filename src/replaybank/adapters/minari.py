"""Moving transitions between replay buffers and local Minari datasets. Needs the `minari` extra."""

import shutil
import warnings
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from tqdm import tqdm

from replaybank._extras import require
from replaybank.collection.replay_sink import ReplaySink
from replaybank.collection.step import Observations, Step, map_arrays

minari = require("minari", "minari")
require("minari.dataset._storages.hdf5_storage", "minari")

__all__ = ["export_dataset", "fill_buffer"]

# Unscaling an action and scaling it again can change its last bit, so an export keeps what the buffer held.
_EXACT_ACTIONS = "replaybank_scaled_action"
_BLOCK = 256  # transitions decoded at a time


def _check_buffer(buffer: Any) -> None:
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(
            f"A {type(buffer).__name__} holds no transitions. Pass a replay buffer, ours or SB3's."
        )


def _is_scaled(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.is_bounded()


def _unscaled(actions: np.ndarray, space: Any) -> np.ndarray:
    """As SB3 hands them to the environment."""
    return (space.low + 0.5 * (actions + 1.0) * (space.high - space.low)).astype(space.dtype)


def _stacked(observations: list[Observations]) -> Observations:
    first = observations[0]
    if isinstance(first, dict):
        return {key: np.stack([each[key] for each in observations]) for key in first}
    return np.stack(observations)


def _at(values: Any, index: int) -> Any:
    return (
        {key: _at(each, index) for key, each in values.items()} if isinstance(values, dict) else values[index]
    )


def fill_buffer(buffer: ReplayBuffer, dataset: Any, *, scale_actions: bool = True) -> int:
    """Add a dataset's transitions to a replay buffer, as SB3 would have stored them, and return how many.

    With several environments, the steps are cut into one equal run for each. An episode that is cut, or that
    was never finished, ends as a timeout.

    :param dataset: a `MinariDataset`, or the id of one on this machine. Nothing is downloaded.
    :param scale_actions: store bounded `Box` actions scaled to [-1, 1], which is what SB3 trains on
    """
    _check_buffer(buffer)
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset, download=False)
    n_envs, space = buffer.n_envs, dataset.action_space
    # The sink is given bounds that it will not scale by, because the actions reach it ready to store.
    as_stored = spaces.Box(-np.inf, np.inf, space.shape) if isinstance(space, spaces.Box) else space
    sink = ReplaySink(buffer, n_envs, dataset.observation_space, as_stored)
    rows, spare = divmod(dataset.total_steps, n_envs)
    if rows > buffer.buffer_size:
        raise ValueError(
            f"The dataset has {dataset.total_steps:,} steps, but the buffer holds {sink.capacity:,}. "
            "Build a larger buffer, or pass part of the dataset, from its filter_episodes."
        )
    if spare:
        warnings.warn(
            f"The dataset's last {spare} steps are left out: a buffer with n_envs={n_envs} takes {n_envs} at "
            "a time. One with n_envs=1 takes them all.",
            stacklevel=2,
        )
    metadata = dataset.storage.get_episode_metadata(dataset.episode_indices)
    starts = np.cumsum([0, *(episode["total_steps"] for episode in metadata)])
    settings = scale_actions and _is_scaled(space), getattr(buffer, "copy_info_dict", False)
    runs = [_run(dataset, starts, env * rows, rows, *settings) for env in range(n_envs)]
    for row in tqdm(zip(*runs, strict=True), "Importing", rows, leave=False, disable=None, unit="row"):
        obs, next_obs, actions, rewards, dones, infos = map(list, zip(*row, strict=True))
        ended, unscored = np.array(dones), np.full(n_envs, np.nan)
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
        actions, exact = episode.actions, infos.pop(_EXACT_ACTIONS, None)
        if (
            scale
            and exact is not None
            and np.array_equal(_unscaled(exact[1:], dataset.action_space), actions)
        ):
            actions = exact[1:]
        elif scale:
            low, high = dataset.action_space.low, dataset.action_space.high
            actions = 2.0 * ((actions - low) / (high - low)) - 1.0
        for t in steps:
            terminated = bool(episode.terminations[t])
            done = terminated or bool(episode.truncations[t]) or t == steps[-1]
            # Counted from the end, since infos may or may not begin with the reset's.
            info = _at(infos, t - len(actions)) if with_infos else {}
            info["TimeLimit.truncated"] = done and not terminated
            sides = _at(episode.observations, t), _at(episode.observations, t + 1)
            yield *sides, actions[t], episode.rewards[t], done, info


def export_dataset(
    buffer: ReplayBuffer, dataset_id: str, *, scale_actions: bool = True, **metadata: Any
) -> Any:
    """Write a replay buffer's transitions as a new local dataset, with no lossy encoding, and return it.

    Episodes go environment by environment, oldest first. One that breaks off is marked as truncated.

    :param dataset_id: such as `"pong/random-v0"`, under `MINARI_DATASETS_PATH`
    :param scale_actions: whether the buffer holds bounded `Box` actions scaled to [-1, 1], as SB3's do.
        The dataset then gets them in the environment's own range.
    :param metadata: arguments of `minari.create_dataset_from_buffers`, such as `author` and `description`
    """
    _check_buffer(buffer)
    if not buffer.size():
        raise ValueError("The buffer is empty, so there is nothing to export. Add transitions first.")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError) as error:
        raise ValueError(f'{dataset_id!r} is not a Minari id. Use the form "pong/random-v0".') from error
    folder = minari.storage.get_dataset_path(dataset_id)
    if not folder.is_absolute():
        raise ValueError("Minari cannot write under a relative MINARI_DATASETS_PATH. Make it absolute.")
    if folder.exists():
        raise FileExistsError(f"The dataset {dataset_id} already exists, in {folder}. Choose another id.")
    if getattr(buffer, "copy_info_dict", False):
        warnings.warn("The buffer's info dicts are not exported. A snapshot keeps them.", stacklevel=2)

    episodes = _episodes(buffer, scale_actions and _is_scaled(buffer.action_space))
    fixed = {"observation_space": buffer.observation_space, "action_space": buffer.action_space}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`?\w+`? is (set to )?None")  # one for each optional field
            return minari.create_dataset_from_buffers(
                dataset_id, episodes, data_format="hdf5", jpeg_encoding=False, **fixed, **metadata
            )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _episodes(buffer: Any, unscale: bool) -> Iterator[Any]:
    rows = buffer.buffer_size
    oldest = buffer.pos + buffer.optimize_memory_usage if buffer.full else 0  # that option spoils one row
    slots = np.arange(oldest, buffer.pos + rows * buffer.full) % rows
    with tqdm(desc="Exporting", total=len(slots) * buffer.n_envs, leave=False, disable=None) as bar:
        for env in range(buffer.n_envs):
            remaining = iter(slots)
            for observations in _chains(buffer, slots, env):
                taken = np.array(list(islice(remaining, len(observations) - 1)))
                yield _episode(buffer, taken, env, observations, unscale)
                bar.update(len(taken))


def _bytes(obs: Observations) -> Any:
    return map_arrays(lambda array: array.tobytes(), obs)


def _chains(buffer: Any, slots: np.ndarray, env: int) -> Iterator[list[Observations]]:
    """The observations of each episode. Minari keeps each once, so a step that does not begin with the
    observation that ended the one before begins another episode, whatever the flags say."""

    def read(arrays: Observations, block: np.ndarray) -> Observations:
        return map_arrays(lambda array: array[block, env], arrays)

    ends = (buffer.dones[:, env] != 0) | (buffer.timeouts[:, env] != 0)
    if hasattr(buffer, "gaps"):
        ends |= buffer.gaps[:, env]
    shift = int(buffer.optimize_memory_usage)
    following = buffer.observations if shift else buffer.next_observations
    chain: list[Observations] = []
    for first in range(0, len(slots), _BLOCK):
        block = slots[first : first + _BLOCK]
        obs, next_obs = (
            read(buffer.observations, block),
            read(following, (block + shift) % buffer.buffer_size),
        )
        for i, slot in enumerate(block):
            if chain and (ends[slot - 1] or _bytes(chain[-1]) != _bytes(_at(obs, i))):
                yield chain
                chain = []
            if not chain:
                chain.append(_at(obs, i))
            chain.append(_at(next_obs, i))
    if chain:
        yield chain


def _shaped(values: Observations, space: Any) -> Observations:
    """SB3 flattens actions, and gives a `Discrete` observation an axis."""
    if isinstance(values, dict):
        return {key: _shaped(each, space[key]) for key, each in values.items()}
    return values.reshape(len(values), *space.shape).astype(space.dtype, copy=False)


def _episode(
    buffer: Any, slots: np.ndarray, env: int, observations: list[Observations], unscale: bool
) -> Any:
    actions, infos = _shaped(buffer.actions[slots, env], buffer.action_space), {}
    if unscale:
        infos[_EXACT_ACTIONS] = np.concatenate(
            [np.zeros_like(actions[:1]), actions]
        )  # the first is the reset's
        actions = _unscaled(actions, buffer.action_space)
    terminations = (buffer.dones[slots, env] != 0) & (buffer.timeouts[slots, env] == 0)
    truncations = np.zeros_like(terminations)
    truncations[-1] = not terminations[-1]
    return minari.data_collector.EpisodeBuffer(
        observations=_shaped(_stacked(observations), buffer.observation_space),
        actions=actions,
        rewards=buffer.rewards[slots, env],
        terminations=terminations,
        truncations=truncations,
        infos=infos,
    )
