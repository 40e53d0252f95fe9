"""Checking and storing the arguments of `Bank.update`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.bank.ring import Ring
from replaybank.sampling import priorities
from replaybank.schema import values
from replaybank.storage.columns import Column


def _rewards(given: np.ndarray, shape: tuple[int, ...], held: np.ndarray) -> np.ndarray:
    if given.shape != shape:
        raise ValueError(f"reward has shape {given.shape}, but needs {shape}: one value for each of the ids.")
    with np.errstate(over="ignore"):
        rewards = given.astype(np.float32).ravel()[held]
    if not np.isfinite(rewards).all():
        raise ValueError("reward holds NaN or a value too large for float32. Give finite rewards.")
    return rewards


def _changes(
    ring: Ring, ids: Any, fields: Mapping[str, Any]
) -> tuple[np.ndarray, list[tuple[Column, np.ndarray]]]:
    """The numbers that are held, and each column's new values for them. Hold the ring's lock."""
    if fixed := [name for name in fields if name in ("obs", "action", "next_obs", "terminated", "truncated")]:
        raise ValueError(
            f"{fixed[0]} cannot be changed once it is stored. Only the reward can, and the fields: "
            f"{list(ring.fields)}."
        )
    fields = dict(fields)
    rewards = values.numeric("reward", fields.pop("reward")) if "reward" in fields else None
    ring.form.refuse_unknown_fields(fields)
    numbers = ring.numbers("ids", ids)
    held = (numbers >= ring.oldest).ravel()
    changes: list[tuple[Column, np.ndarray]] = []
    for name, value in fields.items():
        tree = ring.fields[name]
        parts = zip(tree.leaves, tree.split(name, value), ring.columns[ring.field_columns[name]], strict=True)
        for leaf, part, column in parts:
            changes.append((column, leaf.check(name, part, numbers.shape, only=held)))
    if rewards is not None:
        changes.append((ring.rewards, _rewards(rewards, numbers.shape, held)))
    return numbers.ravel()[held], changes


def update(ring: Ring, ids: Any, fields: Mapping[str, Any]) -> None:
    with ring.updating(), ring.lock:
        numbers, changes = _changes(ring, ids, fields)
        ring.update(numbers, changes)


def check(ring: Ring, ids: Any, fields: Mapping[str, Any]) -> None:
    """Raise what `update` would."""
    with ring.lock:
        _changes(ring, ids, fields)


def check_priorities(ring: Ring, ids: Any, given: Any) -> None:
    """Raise what `Ring.update_priorities` would for these ids and values."""
    with ring.lock:
        ring.numbers("ids", ids)
    priorities.checked(values.numeric("priorities", given))
