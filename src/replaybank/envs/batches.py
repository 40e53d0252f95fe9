"""Reads a vector's batches: observations, which may be nested in dicts and tuples, and infos."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from replaybank.schema.tree import mapped


def copy_row(batch: Any, index: int) -> Any:
    """One environment's observation, which shares no memory with the batch."""
    return mapped(lambda array: array[index].copy(), batch)


def set_row(batch: Any, index: int, row: Any) -> None:
    """Write one environment's observation into the batch. Dict entries are matched by key."""
    if isinstance(batch, dict | tuple):
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            set_row(batch[key], index, row[key])
    else:
        batch[index] = row


def unbatch_info(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of a Gymnasium vector's info, without `final_obs` and `final_info`.

    In such an info, `_key` marks the environments that have `key`.
    """
    own: dict[str, Any] = {}
    for key, values in info.items():
        if key in ("final_obs", "final_info") or (key[:1] == "_" and key[1:] in info):
            continue
        if f"_{key}" not in info or info[f"_{key}"][index]:
            if isinstance(values, Mapping):
                own[key] = unbatch_info(values, index)
            else:
                value = (
                    values[index]
                    if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
                    else values
                )
                own[key] = value.copy() if isinstance(value, np.ndarray) else value
    return own


def final_obs(info: Mapping[str, Any], index: int) -> Any:
    """A copy of the last observation of an episode that a same-step vector has just reset."""
    last = info["final_obs"]
    # Gymnasium's own vectors hold one object for each environment. ale-py's holds a whole batch.
    is_objects = isinstance(last, list) or (isinstance(last, np.ndarray) and last.dtype == object)
    return deepcopy(last[index]) if is_objects else copy_row(last, index)
