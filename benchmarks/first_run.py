"""What importing `Bank`, one `add` and one `sample` cost: `python -m benchmarks.first_run`.

Each figure is the median of five fresh processes, from after NumPy and Gymnasium have been imported. Python's
bytecode is cached, as pip leaves it. Nothing else is kept between processes.
"""

import os
import subprocess
import sys
from statistics import median

from benchmarks.measure import begin, table

PROGRAM = """
import mmap, sys, time
import numpy as np
from gymnasium import spaces

def resident():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * mmap.PAGESIZE

space = spaces.Box(0, 255, tuple(map(int, sys.argv[1].split("×"))), np.uint8, seed=0)
obs = space.sample()
next_obs = space.sample()
before = resident()
start = time.perf_counter()

from replaybank import Bank

bank = Bank(1000, space, spaces.Discrete(2))
bank.add(obs, 0, 0.0, next_obs, False, False)
bank.sample(1)
print(time.perf_counter() - start, (resident() - before) / 1e6)
"""


def first_use(shape: str) -> list[float]:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, shape], env=environment)
    return list(map(float, output.split()))


def main() -> None:
    begin()
    first_use("1")  # which writes the bytecode of a checkout
    rows = []
    for shape in ("4×84×84", "3×64×64"):
        runs = [first_use(shape) for _ in range(5)]
        rows.append([shape, *map(median, zip(*runs, strict=True))])
    table(["observation", "import, add and sample, s", "memory, MB"], rows)


if __name__ == "__main__":
    main()
