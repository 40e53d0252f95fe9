"""Naming a device, and getting arrays onto it without waiting for it."""

import numpy as np
import torch as th


def find_device(name: th.device | str) -> th.device:
    """The device that was asked for. Unlike SB3's `get_device`, this never falls back to the CPU."""
    try:
        device = th.empty(1, device=th.device(name)).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # each back end has its own
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(
            f"Cannot keep the buffer on {name!r}: torch {th.__version__} cannot use it here ({cause}). "
            'Name one that it has, such as "cuda", "cuda:1" or "mps", or leave storage_device out.'
        ) from error
    if device.type == "meta":
        raise ValueError("Cannot keep the buffer on 'meta', which holds no data. Name a real device.")
    return device


def upload(array: np.ndarray, device: th.device) -> th.Tensor:
    """`array` on `device`. On the CPU the two share their memory."""
    tensor = th.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    # A plain copy waits for all earlier work. torch keeps the pinned block until it has been read.
    return tensor.pin_memory().to(device, non_blocking=True)
