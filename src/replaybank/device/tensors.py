"""Handing a batch to torch, on a buffer's device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch as th

from replaybank.device.backend import too_full
from replaybank.device.opening import copying_outlet
from replaybank.device.torch_backend import find_device, is_out_of_memory
from replaybank.schema.tree import mapped
from replaybank.storage.outlet import Outlet

_CURRENT_CARD = {"cuda", th.device("cuda")}
_outlet = cache(copying_outlet)


def default_outlet(device: th.device | str) -> Outlet:
    """It decodes on the host."""
    return _outlet(f"cuda:{th.cuda.current_device()}" if device in _CURRENT_CARD else device)


@contextmanager
def allocating(device: th.device | str) -> Iterator[None]:
    """Raise `MemoryError` in place of torch's own error."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise too_full(device, error) from None


def moved(batch: Any, device: th.device | str) -> Any:
    default_outlet(device).refuse_recording()
    with allocating(device):
        return mapped(lambda tensor: tensor.to(device), batch)


def as_floats(batch: Any, scale: bool) -> Any:
    """As float32, divided by 255 if `scale`."""

    def convert(tensor: th.Tensor) -> th.Tensor:
        with allocating(tensor.device):
            floats = tensor.to(th.float32)
            return floats / 255.0 if scale else floats

    return mapped(convert, batch)


def present_device(name: str) -> th.device:
    """The device that a pickle names, or the CPU if it cannot be used on this machine."""
    try:
        find_device(name)
    except (ValueError, MemoryError):
        return th.device("cpu")
    return th.device(name)
