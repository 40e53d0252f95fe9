"""A first run, with nothing in the kernel cache."""

import os
import subprocess
import sys

import numba
import pytest

from replaybank.codec.tiles.log import TileLog
from replaybank.storage import compiling

FIRST_RUN = """
import numpy as np, psutil
from gymnasium import spaces
from numba.core import event
from replaybank import Bank
from replaybank.storage import compiling

bank, rng = Bank(500, spaces.Box(0, 255, (40, 40), np.uint8), spaces.Discrete(2)), np.random.default_rng(0)
frames = (np.indices((60, 40, 40)).sum(0) + rng.integers(0, 3, (60, 40, 40))).astype(np.uint8)
with event.install_recorder("numba:compile") as record:
    for step in range(59):
        bank.add(frames[step], 0, 0, frames[step + 1], False, False)
        bank.sample(2)
        if step == 0:
            record.buffer.clear()
            print(len(psutil.Process().children()), compiling.puts_trials_off())
    assert (bank.get(bank.ids).obs == frames[:59]).all()
print(len(record.buffer), bank._ring.stores[0].segments[-1].tracks[0].log.NAME)
"""


def test_a_helper_compiles_the_other_codecs_and_the_caller_nothing_after_its_first_step(tmp_path):
    """Tiles make these frames larger, so their trial cannot be put off, and waits for the helper."""
    cold = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    two_cores = "import numba; numba.config.NUMBA_DEFAULT_NUM_THREADS = 2\n"
    result = subprocess.run(
        [sys.executable, "-c", two_cores + FIRST_RUN], env=cold, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("1 True\n0 rice\n", "")


@pytest.mark.parametrize("obstacle", ["one core", "no interpreter", "frozen"])
def test_with_no_helper_the_caller_compiles_everything_at_once(monkeypatch, tmp_path, obstacle):
    done = []
    monkeypatch.setattr(compiling, "JOBS", {job: lambda job=job: done.append(job) for job in compiling.JOBS})
    monkeypatch.setattr(compiling, "_is_cached", lambda job: False)
    monkeypatch.setattr(compiling, "_begun", set())
    monkeypatch.setattr(numba.config, "NUMBA_DEFAULT_NUM_THREADS", 1 if obstacle == "one core" else 4)
    if obstacle == "no interpreter":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    elif obstacle == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    compiling.prepare_kernels.__wrapped__(TileLog)
    assert {"tiles", "matches", "rice", "zstd", "raw", "layouts"} <= set(done)
    assert not compiling.puts_trials_off()
