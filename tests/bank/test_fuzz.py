import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_changed_files_are_refused_or_safe():
    subprocess.run([sys.executable, "-m", "tests.bank.fuzz", "--rounds", "1000"], check=True)
