"""Checking and storing the arguments of `Bank.update`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.bank.ring import Ring
from replaybank.bank.writing import discounts, forms
from replaybank.sampling import priorities
from replaybank.schema import values
from replaybank.schema.schema import DISCOUNT
from replaybank.storage.columns import Column


def _rewards(ring: Ring, given: Any, lead: tuple[int, ...], held: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        rewards = forms.shaped_rewards(given, lead, ring.schema.reward_shape).astype(np.float32)[held]
    if not np.isfinite(rewards).all():
        raise ValueError("reward holds NaN or a value too large for float32. Give finite rewards.")
    return rewards


def _changes(
    ring: Ring, ids: Any, fields: Mapping[str, Any]
) -> tuple[np.ndarray, list[tuple[Column, np.ndarray]]]:
    """The numbers that are held, and each column's new values for them. Hold the ring's lock."""
    if fixed := [name for name in fields if name in ("obs", "action", "next_obs", "terminated", "truncated")]:
        raise ValueError(
            f"{fixed[0]} cannot be changed once it is stored. Only the reward and the discount can, "
            f"and the fields: "
            f"{list(ring.fields)}."
        )
    fields = dict(fields)
    own = {name: fields.pop(name) for name in ("reward", DISCOUNT) if name in fields}
    ring.form.refuse_unknown_fields(fields)
    numbers = ring.numbers("ids", ids)
    held = (numbers >= ring.oldest).ravel()
    changes: list[tuple[Column, np.ndarray]] = []
    for name, value in fields.items():
        tree = ring.fields[name]
        parts = zip(tree.leaves, tree.split(name, value), ring.columns[ring.field_columns[name]], strict=True)
        for leaf, part, column in parts:
            changes.append((column, leaf.check(name, part, numbers.shape, only=held)))
    if "reward" in own:
        changes.append((ring.rewards, _rewards(ring, own["reward"], numbers.shape, held)))
    if DISCOUNT in own:
        new = discounts.checked(own[DISCOUNT], numbers.shape, ring.schema.reward_shape, held)
        changes.append((ring.discounts, new))
    return numbers.ravel()[held], changes


def update(ring: Ring, ids: Any, fields: Mapping[str, Any]) -> None:
    if DISCOUNT in fields and not ring.schema.has_discounts:
        with ring.writing:
            check(ring, ids, fields)
            ring.keep_discounts()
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
