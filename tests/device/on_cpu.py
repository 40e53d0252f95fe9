"""The device's kernels, built by g++ for the CPU."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

from replaybank.device import cuda, nvrtc

_BUILT = Path(__file__).parents[2] / "build" / "kernels"
_OPTIONS = "-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"


def kept(name, make):
    """The path of a file that `make` writes once, for all the tests' processes and later runs."""
    path = _BUILT / name
    if not path.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        make(partial)
        partial.replace(path)
    return path


def built(source, *flags):
    """The path of a shared library."""

    def build(path):
        command = ["g++", *_OPTIONS, *flags, "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source.encode(), check=True)

    return kept(f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:16]}.so", build)


def source(change=("", "")):
    """`change` is a text of the source, and what to put in its place."""
    text = Path(__file__).with_name("platform.cpp").read_text() + nvrtc.source(("common", "decode", "encode"))
    assert change[0] in text
    return text.replace(*change, 1)


class CpuKernels:
    """Launches from the library at `path`, with real threads for a sanitizer to watch."""

    def __init__(self, path, threads, shared_bytes, most_blocks):
        self._library = ctypes.CDLL(str(path))
        self._threads = threads
        self._most_blocks = most_blocks
        self.shared_bytes = shared_bytes
        address, whole = ctypes.c_void_p, ctypes.c_int
        self._library.launch.argtypes = address, *[whole] * 3, address, ctypes.c_longlong, *[address] * 3

    def launch(self, launch, stream, page, outs):
        assert launch.kernel in cuda.NAMES and launch.blocks > 0 and launch.shared_bytes <= self.shared_bytes
        kernel = ctypes.cast(getattr(self._library, launch.kernel), ctypes.c_void_p)
        shape = min(launch.blocks, self._most_blocks), self._threads, launch.shared_bytes
        self._library.launch(kernel, *shape, page, launch.job_at, *[*outs, 0, 0, 0][:3])
