"""Choosing the outlet for a device. A framework is imported only when one of its devices is asked for."""

import sys
import warnings
from typing import Any

from replaybank._extras import require
from replaybank.device import cuda
from replaybank.device.backend import Backend, Card, Kernels
from replaybank.device.copying import CopyingOutlet, Reopening
from replaybank.device.decoding import DecodingOutlet
from replaybank.storage.outlet import Outlet


def _is_instance(device: Any, framework: str, kind: str) -> bool:
    return framework in sys.modules and isinstance(device, getattr(sys.modules[framework], kind, ()))


def _backend(device: Any) -> Backend:
    if _is_instance(device, "jax", "Device"):
        from replaybank.device.jax_backend import JaxBackend

        return JaxBackend(device)
    if not (isinstance(device, str | int) or _is_instance(device, "torch", "device")):
        raise ValueError(
            f"Cannot use the device {device!r:.80}: it is a {type(device).__name__}. Pass one jax.Device, "
            "such as jax.devices()[0], or one torch.device or its name. To spread a batch over several of "
            "JAX's devices, give it to jax.device_put with the sharding."
        )
    require("torch", "torch")
    from replaybank.device.torch_backend import TorchBackend, find_device

    return TorchBackend(find_device(device))


def _reopening(device: Any) -> Reopening:
    if _is_instance(device, "jax", "Device"):  # which cannot be pickled
        return _open_jax_again, (device.platform, device.id)
    return open_outlet, (device, True)


def kernels_for(card: Card | None) -> Kernels | None:
    """They run only on an NVIDIA card."""
    return None if card is None else cuda.kernels_on(card)


def copying_outlet(device: Any) -> Outlet:
    """It decodes on the host, whatever the device."""
    backend = _backend(device)
    return CopyingOutlet(backend, _reopening(backend.device))


def open_outlet(device: Any, is_unpickled: bool = False) -> Outlet:
    """Frames are decoded on the device if it is an NVIDIA card. Pickles name this function."""
    if is_unpickled:
        return open_again(device) or open_outlet("cpu")
    backend = _backend(device)
    backend.kernels = kernels_for(backend.card)
    kind = CopyingOutlet if backend.kernels is None else DecodingOutlet
    return kind(backend, _reopening(backend.device))


def copying_instead(device: Any, cause: Exception) -> Outlet:
    """For a card that cannot run the kernels. The batches are the same."""
    warnings.warn(f"Frames will be decoded on the host, and copied to {device}. {cause}", stacklevel=5)
    return copying_outlet(device)


def _warn_of_absence(device: Any) -> None:
    warnings.warn(
        f"This was kept on {device}, which cannot be used here. It will sample on the host.", stacklevel=4
    )


def open_again(device: Any) -> Outlet | None:
    """After unpickling, perhaps on another machine, where the data must still open. None means the host."""
    try:
        _backend(device)
    except (ValueError, MemoryError):
        _warn_of_absence(device)
        return None
    try:
        return open_outlet(device)
    except (ModuleNotFoundError, RuntimeError, MemoryError) as error:
        return copying_instead(device, error)


def _open_jax_again(platform: str, number: int) -> Outlet:
    import jax

    try:
        [device] = [each for each in jax.local_devices(backend=platform) if each.id == number]
    except (RuntimeError, ValueError):
        _warn_of_absence(f"{platform}:{number}")
        device = jax.local_devices(backend="cpu")[0]
    return open_outlet(device, is_unpickled=True)
