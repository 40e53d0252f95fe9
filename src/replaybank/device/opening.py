"""Choosing the outlet for a device. A framework is imported only when one of its devices is asked for."""

import sys
from typing import Any

from replaybank.device import cuda
from replaybank.device.backend import Card, Kernels
from replaybank.device.copying import CopyingOutlet
from replaybank.device.decoding import DecodingOutlet
from replaybank.storage.outlet import Outlet


def _backend(device: Any) -> Any:
    if "jax" in sys.modules and isinstance(device, sys.modules["jax"].Device):
        from replaybank.device.jax_backend import JaxBackend

        return JaxBackend(device)
    from replaybank.device.torch_backend import TorchBackend, find_device

    return TorchBackend(find_device(device))


def kernels_for(card: Card | None) -> Kernels | None:
    """They run only on an NVIDIA card."""
    return None if card is None else cuda.kernels_on(card)


def open_outlet(device: Any, decodes: bool = True) -> Outlet:
    """With `decodes`, frames are decoded on the device if the kernels can run there."""
    backend = _backend(device)
    backend.kernels = kernels_for(backend.card) if decodes else None
    reopen = open_outlet, (backend.device, decodes)
    return CopyingOutlet(backend, reopen) if backend.kernels is None else DecodingOutlet(backend, reopen)
