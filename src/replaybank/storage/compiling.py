"""Getting every kernel ready at the first `add`. One that compiled during training would look like a hang.

With a warm cache they are all loaded. With a cold one, the caller compiles only what writes its first frames,
and helper processes compile the rest into the cache. Whoever needs one of those early waits for it. A trial
of other codecs can usually be put off instead.
"""

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numba
import numpy as np

from replaybank import codec
from replaybank.codec.cache import NotCached, expect, loading_only
from replaybank.codec.log import FrameLog
from replaybank.codec.reader import to_alignment
from replaybank.codec.registry import CODECS
from replaybank.storage import lookup, open_segment
from replaybank.storage.layout import Layout


def _compile_layouts() -> None:
    stack, observation = Layout((2,), 1, 2, last_axis=True), np.zeros((1, 2), np.uint8)
    stack.join(stack.split(observation), np.zeros(1, np.int64))
    stack.cost([(observation[0], observation[0])])
    open_segment.compile_kernel()


JOBS: dict[str, Callable[[], None]] = {
    **{f"read-{each.NAME}": each.compile_reading for each in CODECS},
    **{each.NAME: each.compile for each in CODECS},
    "lookup": lookup.compile_kernel,
    "layouts": _compile_layouts,
}
_begun: set[str] = set()  # the jobs that are done, or left to a helper
_helpers: list["subprocess.Popen[bytes]"] = []
_waits_for_trials = threading.Event()


def _is_compiling() -> bool:
    return any(helper.poll() is None for helper in _helpers)


def puts_trials_off() -> bool:
    return not _waits_for_trials.is_set() and _is_compiling()


def wait_for_trials() -> None:
    """From now on, this process chooses the same codecs with a cold cache as with a warm one."""
    _waits_for_trials.set()


def _is_cached(job: str) -> bool:
    with suppress(NotCached), loading_only():
        JOBS[job]()
        return True
    return False


def _end(helpers: list["subprocess.Popen[bytes]"]) -> None:
    for helper in helpers:
        helper.kill()
        helper.wait()


def _start_helpers(jobs: list[str]) -> list["subprocess.Popen[bytes]"]:
    """One for each spare core. None are given if they cannot all be started."""
    config, helpers = vars(numba.config), list["subprocess.Popen[bytes]"]()
    count = min(config["NUMBA_DEFAULT_NUM_THREADS"] - 1, len(jobs))
    if not sys.executable or hasattr(sys, "frozen"):  # a frozen program would only start itself again
        return []
    settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "NUMBA_CACHE_DIR": config["CACHE_DIR"]}
    atexit.register(_end, helpers)
    try:
        for number in range(count):
            command, quiet = [sys.executable, "-m", __name__, *jobs[number::count]], subprocess.DEVNULL
            helpers.append(
                subprocess.Popen(command, env=os.environ | settings, stdin=quiet, stdout=quiet, stderr=quiet)
            )
    except OSError:
        _end(helpers)
        return []
    return helpers


@cache
def prepare_kernels(first: type[FrameLog], alone: bool = False) -> None:
    """For a store that begins with this codec, and that may come to use the others unless it is `alone`."""
    others = [each.NAME for each in CODECS if each is not first and not alone]
    wanted = [
        job for job in (f"read-{first.NAME}", "lookup", "layouts", first.NAME, *others) if job not in _begun
    ]
    missing = [job for job in wanted if not _is_cached(job)]
    if missing and (helpers := _start_helpers(missing)):
        _begun.update(missing)
        _helpers.extend(helpers)
        first.compile_writing()
        to_alignment(np.zeros(1, np.uint8))
        for module in (codec, lookup):
            expect(module.__name__, _is_compiling)
    else:
        for job in missing:
            JOBS[job]()
    _begun.update(wanted)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        JOBS[name]()
