"""The kernel cache, in fresh processes, on a small package of its own."""

import os
import subprocess
import sys

import pytest

KERNELS = """
from replaybank.codec.machine import kernel
from little import (
    middle,
)

@kernel
def pick(values):
    return values[middle.PLACE]
"""
RUN = """
import numpy as np
from little.kernels import pick
try:
    print(pick(np.arange(9)[:5]), sum(pick.stats.cache_hits.values()))
except IndexError:
    print("outside")
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"


@pytest.fixture
def run(tmp_path):
    package = tmp_path / "little"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "middle.py").write_text("from little.far import PLACE")
    (package / "kernels.py").write_text(KERNELS)

    def run(place, before="", checked="0"):
        (package / "far.py").write_text(f"PLACE = {place}")
        env = os.environ | {"NUMBA_BOUNDSCHECK": checked, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", before + RUN]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        assert result.stderr == ""
        return result.stdout.strip()

    return run


def test_a_kernel_compiles_again_when_a_file_that_it_depends_on_or_the_bounds_check_changes(run):
    assert run(1) == "1 0"
    assert run(1) == "1 1"
    assert run(7) == "7 0"
    assert run(7, checked="1") == "outside"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_empty_files_and_failed_writes_only_cost_a_compilation(run, tmp_path):
    assert run(1) == "1 0"
    assert run(2, FULL_DISK) == "2 0"
    assert run(2) == "2 0"  # the failed write did not pass the old code off as new
    (file,) = (tmp_path / "cache").glob("little*/*")
    file.write_bytes(b"")
    assert run(2) == "2 0"
    assert file.stat().st_size > 4096


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_is_told_of_compiling_in_one_line(run):
    terminal = "import os, sys; ours, theirs = os.openpty(); sys.stderr = open(theirs, 'w')\n"
    shown = "import atexit; atexit.register(lambda: (sys.stderr.flush(), print(os.read(ours, 999))))\n"
    second = "import numpy, little.kernels; little.kernels.pick(numpy.zeros(9)); print(file=sys.stderr)\n"
    assert run(1, terminal + shown + second).count("compiling") == 1
    assert "compiling" not in run(1, terminal + shown + second)
