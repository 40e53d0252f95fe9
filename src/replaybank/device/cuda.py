"""Loading the kernels on a card and launching them. Every call to NVIDIA's driver is here."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from replaybank._extras import require
from replaybank.device import nvrtc
from replaybank.device.backend import Card, Launch, too_full

NAMES = "move", "decode", "decode_large", "compare", "encode", "encode_large"
_TYPES = ctypes.c_void_p, ctypes.c_longlong, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
_OWN_SHARED_BYTES = 1024  # for `scan`


def _value(result: tuple[Any, ...]) -> Any:
    """NVIDIA's bindings give a status, and then any value."""
    status = result[0]
    if int(status):
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise too_full("The card", f"CUDA reported {status.name}.")
        raise RuntimeError(f"CUDA reported {status.name}.")
    return result[1] if len(result) > 1 else None


class CudaKernels:
    """The kernels on one card, in its primary context, which torch and JAX use too."""

    def __init__(self, card: Card) -> None:
        driver = self._driver = require("cuda.bindings.driver", "gpu")
        _value(driver.cuInit(0))
        device = _value(driver.cuDeviceGet(card.ordinal))

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _value(driver.cuDeviceGetAttribute(which, device))

        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - _OWN_SHARED_BYTES
        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        cubin = nvrtc.compiled(*capability, card.release)
        self._context = _value(driver.cuDevicePrimaryCtxRetain(device))
        module = self._call(driver.cuModuleLoadData, cubin)
        self._functions = {
            name: self._call(driver.cuModuleGetFunction, module, name.encode()) for name in NAMES
        }
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for function in self._functions.values():
            self._call(driver.cuFuncSetAttribute, function, limit, self.shared_bytes)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the driver in this card's context, and leave the thread with the context that it had."""
        driver = self._driver
        before = _value(driver.cuCtxGetCurrent())
        if int(before) == int(self._context):
            return _value(function(*arguments))
        # An interrupt can come just before a `finally`'s call. Unlike a pop, this one is safe to repeat.
        try:
            _value(driver.cuCtxSetCurrent(self._context))
            result = function(*arguments)
            _value(driver.cuCtxSetCurrent(before))
        except BaseException:
            driver.cuCtxSetCurrent(before)
            raise
        return _value(result)

    def launch(self, launch: Launch, stream: int, page: int, outs: list[int]) -> None:
        shape = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
        arguments = (page, launch.job_at, *[*outs, 0, 0, 0][:3]), _TYPES
        self._call(self._driver.cuLaunchKernel, self._functions[launch.kernel], *shape, stream, arguments, 0)


kernels_on = cache(CudaKernels)
