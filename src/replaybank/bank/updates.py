"""Checking and storing the arguments of `Bank.update`."""

from collections.abc import Mapping
from typing import Any

from replaybank.bank.ring import Ring
from replaybank.bank.steps import refuse_unknown_fields


def update(ring: Ring, ids: Any, fields: Mapping[str, Any]) -> None:
    if fixed := [
        name for name in fields if name in ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    ]:
        raise ValueError(
            f"{fixed[0]} cannot be changed once it is stored. Only the fields can: {list(ring.fields)}."
        )
    refuse_unknown_fields(ring, fields)
    with ring.updating(), ring.lock:
        numbers = ring.numbers("ids", ids)
        held = (numbers >= ring.oldest).ravel()
        changes = []
        for name, value in fields.items():
            tree = ring.fields[name]
            parts = zip(
                tree.leaves, tree.split(name, value), ring.columns[ring.field_columns[name]], strict=True
            )
            for leaf, part, column in parts:
                array = leaf.check(name, part, numbers.shape, only=held)
                changes.append((column, array))
        ring.update(numbers.ravel()[held], changes)
