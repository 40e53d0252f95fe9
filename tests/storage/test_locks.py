"""A fork takes every ring's lock, in no particular order."""

import os
import subprocess
import sys

import pytest

# The thread holds the lock that the fork takes last, and then needs the first, as a finalizer may.
CROSSED = """
import os, threading, time
from replaybank.storage.locks import new_lock

first, last, is_holding = new_lock(outer=True), new_lock(), threading.Event()

def cross():
    with last:
        is_holding.set()
        while first.acquire(blocking=False):
            first.release()
            time.sleep(0.01)
        with first:
            pass

threading.Thread(target=cross).start()
is_holding.wait()
if (child := os.fork()) == 0:
    os._exit(0 if first.acquire(blocking=False) and last.acquire(blocking=False) else 1)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows does not fork")
def test_a_fork_gives_way_to_a_thread_that_needs_a_second_lock():
    subprocess.run([sys.executable, "-c", CROSSED], check=True, timeout=60)
