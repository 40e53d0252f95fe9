"""Compiling the kernels, with the NVRTC of the framework's own release of CUDA.

What the framework runs on, its NVRTC compiles for; a newer one may know neither the card nor the driver.
NVIDIA's bindings take the newest that is installed, with no way to choose, so it is called through ctypes.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache
from pathlib import Path

_LIBRARIES = "libnvrtc.so.*", "nvrtc64_*_0.dll"
_BUILTINS = "libnvrtc-builtins.so.*", "nvrtc-builtins64_*.dll"


def source(names: tuple[str, ...] = ("platform", "common", "decode", "encode")) -> str:
    folder = Path(__file__).with_name("source")
    return "\n".join((folder / f"{name}.cu").read_text("utf-8") for name in names)


def _wheel(release: int) -> str:
    return "nvidia-cuda-nvrtc" if release >= 13 else f"nvidia-cuda-nvrtc-cu{release}"


def _files_in_wheel(release: int, patterns: tuple[str, ...]) -> list[str]:
    from importlib import metadata  # which is slow to import

    try:
        wheel = metadata.distribution(_wheel(release))
    except metadata.PackageNotFoundError:
        return []
    if not wheel.version.startswith(f"{release}."):
        return []
    return [str(path.locate()) for path in wheel.files or () if any(map(path.match, patterns))]


@cache
def _library(release: int) -> ctypes.CDLL:
    """From NVIDIA's wheel, which pip installs with the framework; or else as conda or a toolkit has it."""
    for path in _files_in_wheel(release, _BUILTINS):  # not every NVRTC looks for them beside itself
        ctypes.CDLL(path)
    number = f"{release}.2" if release == 11 else str(release)
    name = (
        f"nvrtc64_{number.replace('.', ''):0<3}_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{number}"
    )
    try:
        return ctypes.CDLL(next(iter(_files_in_wheel(release, _LIBRARIES)), name))
    except OSError as error:
        raise ModuleNotFoundError(
            f"This feature needs NVRTC {release}, to match the framework's CUDA {release}, but it cannot be "
            f'loaded ({error}). Run `pip install "{_wheel(release)}=={release}.*"`.',
            name=_wheel(release),
        ) from error


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(f"{name} failed with NVRTC's error {status}.")


def _output(library: ctypes.CDLL, program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    _call(library, f"nvrtcGet{kind}Size", program, byref(size))
    output = ctypes.create_string_buffer(size.value)
    _call(library, f"nvrtcGet{kind}", program, output)
    return output.raw


@cache
def compiled(major: int, minor: int, release: int) -> bytes:
    """The kernels for a card of this compute capability, by this release of CUDA. It needs no card."""
    library = _library(release)
    program = c_void_p()
    _call(library, "nvrtcCreateProgram", byref(program), source().encode(), b"replaybank.cu", 0, None, None)
    try:
        options = (c_char_p * 2)(b"--gpu-architecture=sm_%d%d" % (major, minor), b"--std=c++17")
        if library.nvrtcCompileProgram(program, len(options), options):
            log = _output(library, program, "ProgramLog")[:-1].decode(errors="replace")
            raise RuntimeError(
                f"NVRTC {release} cannot compile for a card of compute capability {major}.{minor}. Install "
                f"torch or JAX for a release of CUDA that supports the card. It said: {log}"
            )
        return _output(library, program, "CUBIN")
    finally:
        library.nvrtcDestroyProgram(byref(program))
