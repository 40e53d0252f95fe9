"""Each sanitizer stops a deliberate mistake. These tests are collected only by name, under `run`."""

import os
import subprocess
import sys
from pathlib import Path

MISTAKES = {
    "address": (
        "heap-buffer-overflow",
        """
source = np.zeros(5000, np.uint8)
_core.gather(np.zeros(5001, np.uint8), [0], [_core.address_of(source)], [5001])
""",
    ),
    "thread": (
        "data race",
        """
rows = np.zeros(1 << 20, np.int8)
values = np.ones(len(rows), np.int16)

def write():
    for _ in range(20):
        _core.write_rows(rows, 0, values)

for _ in range(2):
    threading.Thread(target=write).start()
""",
    ),
}


def test_the_sanitizer_is_at_work():
    report, mistake = MISTAKES[Path(os.environ["SANITIZED_CORE"]).name]
    program = f"import threading, numpy as np\nfrom replaybank import _core\n{mistake}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert report in result.stderr
