"""Handing a batch to torch, on the buffer's device."""

from functools import cache
from typing import Any

import torch as th

from replaybank.device.opening import open_outlet
from replaybank.storage.outlet import Outlet

_CPU = th.device("cpu")


@cache
def default_outlet(device: th.device | str) -> Outlet:
    """It decodes on the host."""
    return open_outlet(device, decodes=False)


def are_as_stored(buffer: Any) -> bool:
    """Whether a buffer's samples are its arrays as they are, on the CPU."""
    return buffer.device == _CPU and not buffer.normalize_images and buffer.output_dtype == "raw"
