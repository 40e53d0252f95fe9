"""Loading the kernels on a card and launching them. Every call to NVIDIA's driver is here."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from replaybank._extras import require
from replaybank.device import nvrtc
from replaybank.device.backend import Card, Launch

NAMES = "move", "decode", "decode_large", "compare", "encode", "encode_large"
_TYPES = ctypes.c_void_p, ctypes.c_longlong, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
_OWN_SHARED_BYTES = 1024  # for `scan`


def _value(result: tuple[Any, ...]) -> Any:
    """NVIDIA's bindings give a status, and then any value."""
    if int(result[0]):
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[1] if len(result) > 1 else None


class CudaKernels:
    """The kernels on one card, in its primary context, which torch and JAX use too."""

    def __init__(self, where: Card) -> None:
        driver = self._driver = require("cuda.bindings.driver", "gpu")
        _value(driver.cuInit(0))
        card = _value(driver.cuDeviceGet(where.ordinal))
        major, minor, shared = (
            _value(
                driver.cuDeviceGetAttribute(
                    getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), card
                )
            )
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            )
        )
        self.shared_bytes, self._context = (
            shared - _OWN_SHARED_BYTES,
            _value(driver.cuDevicePrimaryCtxRetain(card)),
        )
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current():
            module = _value(driver.cuModuleLoadData(nvrtc.compiled(major, minor, where.release)))
            self._functions = {
                name: _value(driver.cuModuleGetFunction(module, name.encode())) for name in NAMES
            }
            for function in self._functions.values():
                _value(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))

    @contextmanager
    def _current(self) -> Iterator[None]:
        _value(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _value(self._driver.cuCtxPopCurrent())

    def launch(self, launch: Launch, stream: int, page: int, outs: list[int]) -> None:
        shape = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
        arguments = (page, launch.job_at, *[*outs, 0, 0, 0][:3]), _TYPES
        with self._current():
            _value(self._driver.cuLaunchKernel(self._functions[launch.kernel], *shape, stream, arguments, 0))


kernels_on = cache(CudaKernels)
