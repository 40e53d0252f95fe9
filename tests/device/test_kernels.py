"""The kernels' source: it compiles for real cards, and on real threads it has no race and stays in bounds."""

import os
import subprocess
import sys

import pytest

from replaybank.device import cuda, nvrtc
from tests.device import on_cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC, and g++'s sanitizers")


def test_nvrtc_compiles_them_for_a_new_card():
    """The stand-in's cards are old ones."""
    binary = nvrtc.compiled(12, 0, 13)
    assert binary.startswith(b"\x7fELF") and all(f".text.{name}\0".encode() in binary for name in cuda.NAMES)


def test_a_card_that_nvrtc_does_not_know_is_named():
    with pytest.raises(RuntimeError, match=r"compute capability 3\.0"):
        nvrtc.compiled(3, 0, 13)


def sanitized(kind, threads, forms=(), change=("", "")):
    runtime = subprocess.check_output(["g++", f"-print-file-name=lib{kind[0]}san.so"], text=True).strip()
    standard = subprocess.check_output(["g++", "-print-file-name=libstdc++.so"], text=True).strip()
    options = {
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    path = on_cpu.built(on_cpu.source(change), "-g", f"-fsanitize={kind}", "-fno-sanitize-recover=all")
    command = [sys.executable, "-m", "tests.device.cases", path, str(threads), *forms]
    env = os.environ | options | {"LD_PRELOAD": f"{runtime} {standard}"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("kind", "threads", "forms"),
    [("address,alignment", 2, ()), ("thread", 64, ("planes", "four-byte pixels", "scaled last axis"))],
)
def test_sanitizers_find_nothing(kind, threads, forms):
    result = sanitized(kind, threads, forms)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_missing_barrier_would_be_found():
    change = "winner[place] = -1;\n    __syncthreads();", "winner[place] = -1;"
    assert "ThreadSanitizer: data race" in sanitized("thread", 64, ["grey stack"], change).stderr
