"""The first `add` and `sample` with no cached kernels: `python -m benchmarks.first_run`.

Each figure is the median of three fresh processes, each with an empty cache, from after the imports.
"""

import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.measure import begin, table

PROGRAM = """
import sys, time
import numpy as np, psutil
from gymnasium import spaces
from replaybank import CompressedReplayBuffer

space = spaces.Box(0, 255, tuple(map(int, sys.argv[1].split("×"))), np.uint8)
buffer, obs = CompressedReplayBuffer(1000, space, spaces.Discrete(2), "cpu"), space.sample()[None]
start = time.perf_counter()
buffer.add(obs, obs, np.zeros(1, int), np.zeros(1, np.float32), np.zeros(1, bool), [{}])
buffer.sample(32)
print(time.perf_counter() - start)
psutil.wait_procs(psutil.Process().children())
print(time.perf_counter() - start)
"""


def seconds(shape: str) -> list[float]:
    with TemporaryDirectory() as cache:
        command, settings = [sys.executable, "-c", PROGRAM, shape], os.environ | {"NUMBA_CACHE_DIR": cache}
        return list(map(float, subprocess.check_output(command, env=settings).split()))


def main() -> None:
    begin()
    rows = [
        [shape, *map(median, zip(*(seconds(shape) for _ in range(3)), strict=True))]
        for shape in ("4×84×84", "3×64×64")
    ]
    table(["observation", "first add and sample, s", "until every kernel is cached, s"], rows)


if __name__ == "__main__":
    main()
