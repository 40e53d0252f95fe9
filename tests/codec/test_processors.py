"""The codecs store the same bytes on every processor: in both builds for x86-64, and on aarch64."""

import os
import platform
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from replaybank import _core
from replaybank.codec.log import Pixels
from replaybank.codec.registry import CODECS
from tests.pictures import KINDS, film

ROOT = Path(__file__).parents[2]
CROSS_COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"


def films():
    """Frames as matrices of bytes, in sizes that leave a vector register part full."""
    for kind in KINDS:
        colour = film(kind, 24, (3, 37, 45))
        yield film(kind, 24, (84, 84)), Pixels(1)
        yield colour.reshape(24, 3 * 37, 45), Pixels(3, True)
        yield colour.transpose(0, 2, 3, 1).reshape(24, 37, 3 * 45), Pixels(3)


def stored_hashes():
    for frames, pixels in films():
        for codec in CODECS:
            log = codec(2, *frames.shape[1:], pixels=pixels)
            assert log.append(frames.reshape(len(frames), -1), np.arange(len(frames)) % 2)
            state = log.closed()[0].state()
            stored = b"".join(np.asarray(value).tobytes() for value in state.values())
            yield f"{codec.NAME}:{sha256(stored).hexdigest()}"


@pytest.mark.skipif(_core.BUILD == "baseline", reason="this is the only build that runs here")
def test_the_baseline_build_stores_the_same_bytes():
    command = [sys.executable, "-m", "tests.codec.test_processors"]
    environment = os.environ | {"REPLAYBANK_BASELINE": "1"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert output.split() == ["baseline", *stored_hashes()]


def compiled(compiler, level, program):
    sources = [*ROOT.glob("cpp/codec/**/*.cpp"), *ROOT.glob("cpp/storage/*.cpp"), ROOT / "cpp" / "pool.cpp"]
    whole = "".join(f'#include "{path}"\n' for path in [*sources, Path(__file__).with_name("driver.cpp")])
    options = ["-std=c++20", level, "-ffp-contract=off", "-fno-trapping-math", "-static", "-pthread"]
    command = [compiler, *options, "-I", ROOT / "cpp", "-x", "c++", "-", "-o", program]
    subprocess.run(command, input=whole, text=True, check=True)
    return program


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, ["g++", CROSS_COMPILER, EMULATOR])),
    reason="needs x86-64, and Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_aarch64_stores_the_same_bytes_and_reads_them(tmp_path):
    native = compiled("g++", "-O0", tmp_path / "native")
    emulated = compiled(CROSS_COMPILER, "-O3", tmp_path / "emulated")
    results = set()
    for frames, pixels in films():
        arguments = [str(int(number)) for number in (*frames.shape[1:], *pixels)]
        expected = subprocess.check_output([native, *arguments], input=frames.tobytes())
        assert subprocess.check_output([EMULATOR, emulated, *arguments], input=frames.tobytes()) == expected
        results.add(expected)
    assert len(results) == 3 * len(KINDS)
    assert {codec.NAME for codec in CODECS} <= set(expected.decode().split()), "Add the codec to driver.cpp."


if __name__ == "__main__":
    print(_core.BUILD, *stored_hashes())
