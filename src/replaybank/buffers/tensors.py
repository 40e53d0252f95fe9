"""Handing a batch to torch, on the buffer's device."""

from functools import cache

import torch as th

from replaybank.device.opening import open_outlet
from replaybank.storage.outlet import Outlet


@cache
def default_outlet(device: th.device | str) -> Outlet:
    """It decodes on the host."""
    return open_outlet(device, decodes=False)
