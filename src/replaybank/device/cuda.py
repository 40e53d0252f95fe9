"""Compiling the kernels with NVRTC and launching them. Every call to NVIDIA's libraries is here."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any

from replaybank._extras import require
from replaybank.device.backend import Launch

NAMES = "move", "decode", "decode_large", "compare", "encode", "encode_large"
_TYPES = ctypes.c_void_p, ctypes.c_longlong, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
_OWN_SHARED_BYTES = 1024  # for `scan`


def source(names: tuple[str, ...] = ("platform", "common", "decode", "encode")) -> str:
    folder = files(__package__) / "source"
    return "\n".join((folder / f"{name}.cu").read_text("utf-8") for name in names)


def _value(result: tuple[Any, ...]) -> Any:
    """NVIDIA's bindings give a status, and then any value."""
    if int(result[0]):
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[1] if len(result) > 1 else None


def compiled(major: int, minor: int) -> bytes:
    """The kernels for a card of this compute capability. It needs no card."""
    nvrtc = require("cuda.bindings.nvrtc", "gpu")
    program = _value(nvrtc.nvrtcCreateProgram(source().encode(), b"replaybank.cu", 0, [], []))
    try:
        options = [b"--gpu-architecture=sm_%d%d" % (major, minor), b"--std=c++17"]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(_value(nvrtc.nvrtcGetProgramLogSize(program)))
            _value(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(
                f"NVRTC cannot compile for a card of compute capability {major}.{minor}. Install the "
                "versions of cuda-bindings and NVRTC that support it. It said: "
                f"{log[:-1].decode(errors='replace')}"
            )
        binary = bytearray(_value(nvrtc.nvrtcGetCUBINSize(program)))
        _value(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaKernels:
    """The kernels on one card, in its primary context, which torch and JAX use too."""

    def __init__(self, ordinal: int) -> None:
        driver = self._driver = require("cuda.bindings.driver", "gpu")
        _value(driver.cuInit(0))
        card = _value(driver.cuDeviceGet(ordinal))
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
            module = _value(driver.cuModuleLoadData(compiled(major, minor)))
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
