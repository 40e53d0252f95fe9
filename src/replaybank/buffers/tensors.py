"""Handing freshly made arrays to torch, with no copy where none is needed."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch as th

from replaybank.storage.device.transfer import upload

Converter = Callable[[np.ndarray], th.Tensor]


@cache
def converter(device: th.device | str, queued: bool = False) -> Converter:
    """Gives a function that moves an array, which it may keep, to `device`; if `queued`, asynchronously."""
    if th.device(device).type == "cpu":
        return th.from_numpy
    if queued:
        return partial(upload, device=th.device(device))
    return lambda array: th.from_numpy(array).to(device)


def inputs(observations: Any, convert: Converter) -> Any:
    """A batch of observations, an array or a dict of them, as a network takes it."""
    if isinstance(observations, dict):
        return {key: inputs(array, convert) for key, array in observations.items()}
    tensor = convert(observations)
    # Floats may go straight into a matrix product, whose rounding can depend on their alignment.
    return tensor.clone() if observations.dtype.char == "f" and tensor.data_ptr() % 64 else tensor
