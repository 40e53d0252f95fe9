"""The device's kernels, built by g++ for the CPU."""

import ctypes
import hashlib
import os
import subprocess
import threading
from functools import cache
from pathlib import Path

from replaybank.device import cuda

_BUILT = Path(__file__).parents[2] / "build" / "kernels"
_one_at_a_time = threading.Lock()


@cache
def library(*flags, change=("", "")):
    """`change` is a text of the source, and what to put in its place."""
    source = Path(__file__).with_name("platform.cpp").read_text() + cuda.source(
        ("common", "decode", "encode")
    )
    assert change[0] in source
    source = source.replace(*change, 1)
    path = _BUILT / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread", *flags]
        subprocess.run(["g++", *options, "-x", "c++", "-", "-o", partial], input=source.encode(), check=True)
        partial.replace(path)
    return path


class CpuKernels:
    """As on a card with 48 kB of shared memory. `launches` lists the kernels that have run."""

    def __init__(self, path=None, threads=1, shared_bytes=47 << 10, most_blocks=1 << 30):
        self._library, self._threads, self._most_blocks = (
            ctypes.CDLL(str(path or library())),
            threads,
            most_blocks,
        )
        self.shared_bytes, self.launches = shared_bytes, []
        address, whole = ctypes.c_void_p, ctypes.c_int
        self._library.launch.argtypes = (
            address,
            whole,
            whole,
            whole,
            address,
            ctypes.c_longlong,
            *[address] * 3,
        )

    def launch(self, launch, stream, page, outs):
        assert launch.kernel in cuda.NAMES and launch.blocks > 0 and launch.shared_bytes <= self.shared_bytes
        self.launches.append(launch.kernel)
        kernel = ctypes.cast(getattr(self._library, launch.kernel), ctypes.c_void_p)
        shape = min(launch.blocks, self._most_blocks), self._threads, launch.shared_bytes
        with _one_at_a_time:
            self._library.launch(kernel, *shape, page, launch.job_at, *[*outs, 0, 0, 0][:3])
