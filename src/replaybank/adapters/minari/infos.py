"""Which of a dataset's infos become a bank's fields, and with which spaces."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from tqdm import tqdm

from replaybank.adapters.minari import datasets, episodes
from replaybank.adapters.minari.actions import EXACT_ACTIONS
from replaybank.adapters.minari.datasets import minari
from replaybank.bank.making.building import space_of

# The kind of a value: an empty array of its dtype and shape, or a dict of kinds.
Kind = Any


def info_spaces(
    dataset: Any, observed: spaces.Space, chosen: Mapping[str, spaces.Space] | Collection[str] | None
) -> dict[str, spaces.Space]:
    """The space of each info to keep. Unless `chosen` gives them, this reads every episode."""
    if isinstance(chosen, Mapping):
        return dict(chosen.items())
    if isinstance(chosen, str) or not isinstance(chosen, Collection | None):
        raise ValueError(f"fields must be a list of infos' names, or map each to a space, not {chosen!r}.")
    described = dataset.storage.metadata.get(datasets.FIELDS, {})
    found = {
        name: minari.serialization.deserialize_space(space)
        for name, space in described.items()
        if chosen is None or name in chosen
    }
    if chosen is not None and found.keys() >= set(chosen):
        return found
    kinds, faults = _survey(dataset, observed, chosen, skipped={*found, EXACT_ACTIONS})
    found |= {name: space_of(name, kind) for name, kind in kinds.items()}
    if faults:
        listed = "; ".join(f"{name!r} {fault}" for name, fault in faults.items())
        raise ValueError(
            f"A field needs numbers of one shape at every step, but the info {listed}. "
            f"Pass fields={list(found)} to keep only the others."
        )
    return found


def _survey(
    dataset: Any, observed: spaces.Space, chosen: Collection[str] | None, skipped: set[str]
) -> tuple[dict[str, Kind], dict[str, str]]:
    """The kind of each info that can be a field, and what is wrong with each that cannot."""
    kinds: dict[str, Kind] = {}
    faults: dict[str, str] = {}
    first = None
    checked = episodes.checked(dataset, observed)
    for episode in tqdm(checked, "Checking", len(dataset), leave=False, disable=None, unit="episode"):
        infos = episode.infos or {}
        first = episode.id if first is None else first
        for name in dict.fromkeys([*kinds, *infos] if chosen is None else chosen):
            if name in skipped or name in faults:
                continue
            try:
                if name not in infos:
                    raise ValueError("is missing")
                if name not in kinds and episode.id != first:
                    raise ValueError("first appears")
                kind = _kind(infos[name], len(episode.rewards))
                kinds[name] = _widened(kinds.get(name, kind), kind)
            except ValueError as error:
                kinds.pop(name, None)
                faults[name] = f"{error} in episode {episode.id}"
    return kinds, faults


def _kind(info: Any, steps: int) -> Kind:
    info = episodes.by_key(info)
    if isinstance(info, dict):
        return {key: _kind(part, steps) for key, part in info.items()}
    values = episodes.at_each_step(info, steps)
    if values is None:
        raise ValueError("lacks a value of one shape for each step")
    if values.dtype.kind not in "biuf":
        raise ValueError("is not numeric")
    return values[:0].copy()


def _widened(kind: Kind, other: Kind) -> Kind:
    """A kind that holds both. Minari gives an info that is 0 in one episode and 0.5 in another two dtypes."""
    if isinstance(kind, dict) and isinstance(other, dict) and kind.keys() == other.keys():
        return {key: _widened(part, other[key]) for key, part in kind.items()}
    if isinstance(kind, dict) or isinstance(other, dict) or kind.shape != other.shape:
        raise ValueError("changes its shape")
    return np.concatenate([kind, other])
