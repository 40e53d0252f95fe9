"""Reading a Minari dataset into a new bank."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from tqdm import tqdm

from replaybank import _arguments
from replaybank.adapters.minari import datasets
from replaybank.adapters.minari.datasets import row
from replaybank.adapters.minari.episodes import checked, field
from replaybank.adapters.minari.infos import info_spaces
from replaybank.adapters.minari.metadata import meta_of
from replaybank.bank import arguments
from replaybank.bank.bank import Bank
from replaybank.bank.internals import Internals
from replaybank.schema.schema import DISCOUNT, MAX_TRANSITIONS, free_name


def import_dataset(
    dataset: Any,
    *,
    capacity: int | None = None,
    observation_keys: Collection[str] | None = None,
    fields: Mapping[str, spaces.Space] | Collection[str] | None = None,
    meta_keys: Collection[str] | None = None,
    **options: Any,
) -> Bank:
    """A new bank of a dataset's episodes, read one at a time. An unfinished episode ends as truncated.

    Infos become fields, and an episode's metadata, such as its seed, becomes its `meta`.

    A step's field is the info that came with its next observation. A field that was exported from a bank gets
    its space back. Any other gets a `Box`, or a `Dict` of them, whose dtype holds its values in every
    episode; finding that reads the dataset once more. An episode's `meta` can have 64 KiB of JSON. If the
    import fails, no bank is left in `directory`.

    :param dataset: a `MinariDataset`, or the id of one on this machine. Nothing is downloaded.
    :param capacity: by default there is none, so that what is added later drops nothing
    :param observation_keys: keep only these keys of a `Dict` observation, to leave out a `Text` one
    :param fields: the names of the infos to keep, or a dict that gives each a space; by default, all. A name
        that a field cannot have, such as `discount`, gets `_` after it. The discounts that
        `export_dataset` wrote become the steps' own again.
    :param meta_keys: keep only these keys of each episode's metadata
    :param options: `directory`, `prioritized`, `alpha`, `seed` or `threads`, as `Bank` takes them
    :returns: a bank of one environment, with actions as the environment took them
    :raises ValueError: if the dataset is empty or larger than `capacity`, an episode is incomplete, a
        value does not fit its space, an info is not numeric at every step, or metadata is too large

    Example::

        export_dataset(bank, "cartpole/random-v0")
        assert len(import_dataset("cartpole/random-v0", directory="on-disk")) == len(bank)
    """
    dataset = datasets.opened(dataset)
    if fixed := sorted(options.keys() & {"n_envs", "autoreset"}):
        raise ValueError(f"import_dataset takes no {fixed[0]}. Call copy(n_envs=...) on the bank it returns.")
    steps = dataset.total_steps
    if not steps:
        raise ValueError("The dataset has no steps, so there is nothing to import.")
    capacity = None if capacity is None else _arguments.size("capacity", capacity, 1, MAX_TRANSITIONS)
    if capacity is not None and capacity < steps:
        raise ValueError(
            f"The dataset has {steps:,} steps, but the capacity is {capacity:,}. Raise it, or pass part of "
            "the dataset, from its filter_episodes."
        )
    if isinstance(meta_keys, str):
        raise ValueError(f"meta_keys must be a list of keys, not {meta_keys!r}.")
    observed = _observation_space(dataset.observation_space, observation_keys)
    metas = [
        meta_of(each, meta_keys) for each in dataset.storage.get_episode_metadata(dataset.episode_indices)
    ]
    kept = info_spaces(dataset, observed, fields)
    has_discounts = bool(dataset.storage.metadata.get(datasets.HAS_DISCOUNTS))
    if has_discounts:
        kept.pop(DISCOUNT, None)
    info_names = {free_name(name, kept): name for name in kept}

    def fill(bank: Bank) -> None:
        episodes = checked(dataset, observed)
        shown = tqdm(episodes, "Importing", len(dataset), leave=False, disable=None, unit="episode")
        for episode, meta in zip(shown, metas, strict=True):
            try:
                _add(bank, episode, info_names, meta, has_discounts)
            except ValueError as error:
                raise ValueError(f"Cannot import episode {episode.id}. {error}") from error

    fields = {name: kept[info] for name, info in info_names.items()}
    return Internals.new_bank(
        fill, arguments.schema(capacity, observed, dataset.action_space, None, None, fields), **options
    )


def _observation_space(space: spaces.Space, keys: Collection[str] | None) -> spaces.Space:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if keys is None:
        if text := [key for key, part in parts.items() if isinstance(part, spaces.Text)]:
            others = [key for key in parts if key not in text]
            raise ValueError(f"A bank cannot store the text in {text}. Pass observation_keys={others}.")
        return space
    if isinstance(keys, str) or not keys or not parts.keys() >= set(keys):
        raise ValueError(f"observation_keys must be a list of some of the keys {list(parts)}, not {keys!r}.")
    return spaces.Dict([(key, part) for key, part in parts.items() if key in keys])


def _add(
    bank: Bank, episode: Any, info_names: dict[str, str], meta: dict[str, Any], has_discounts: bool
) -> None:
    steps = len(episode.rewards)
    observations = episode.observations
    infos = episode.infos or {}
    if isinstance(bank.observation_space, spaces.Dict):
        observations = {key: observations[key] for key in bank.observation_space.spaces}
    fields = {
        name: field(info, bank.fields[name], infos.get(info), steps) for name, info in info_names.items()
    }
    if has_discounts:
        fields[DISCOUNT] = field(DISCOUNT, spaces.Box(0, 1, ()), infos.get(DISCOUNT), steps)
    ends = np.flatnonzero(np.logical_or(episode.terminations, episode.truncations)[:-1]) + 1
    for start, stop in pairwise(
        [0, *ends.tolist(), steps] if steps else []
    ):  # a flag ends an episode, wherever it is
        at = slice(start, stop)
        flags: dict[str, Any] = {
            "terminated": bool(episode.terminations[stop - 1]),
            "truncated": bool(episode.truncations[stop - 1]),
        }
        obs = row(observations, slice(start, stop + 1))
        bank.add_episode(
            obs, row(episode.actions, at), episode.rewards[at], **flags, meta=meta, **row(fields, at)
        )
