"""The steps' own discounts. A bank or a recorder has a column for them only once it has been given one."""

from math import prod
from typing import Any

import numpy as np

from replaybank.bank.writing.target import Target
from replaybank.schema import values


def checked(given: Any, lead: tuple[int, ...], shape: tuple[int, ...], only: Any = slice(None)) -> np.ndarray:
    """In the `shape` of a reward, with `lead` as a single axis. A mask `only` leaves the others out."""
    array = values.numeric("discount", given)
    if array.shape not in ((), lead, lead + shape):
        wanted = f"{lead}: one value for each transition" if lead else "a single value"
        other = f", or the shape of reward, {lead + shape}" if shape else ""
        raise ValueError(f"discount has shape {array.shape}, but needs {wanted}{other}.")
    spread = np.empty(lead + shape, array.dtype)
    spread.T[...] = array.T  # which repeats it along the last axes
    spread = spread.reshape(-1, *shape)[only]
    if not (is_sound := (spread >= 0) & (spread <= 1)).all():
        raise ValueError(
            f"discount must lie from 0 to 1, but holds {spread[~is_sound][0]}. Pass the step's own discount, "
            "which the bank multiplies by gamma."
        )
    return spread.astype(np.float32, copy=False)


def column(target: Target, given: Any, lead: tuple[int, ...]) -> list[np.ndarray]:
    """What follows the other columns of some steps, which have been checked. Hold `writing`."""
    shape = target.schema.reward_shape
    if given is None:
        return [np.ones((prod(lead), *shape), np.float32)] if target.schema.has_discounts else []
    discounts = checked(given, lead, shape)
    if not target.schema.has_discounts:
        target.keep_discounts()
    return [discounts]
