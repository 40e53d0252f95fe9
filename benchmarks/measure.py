"""Timing, memory readings and tables for the benchmarks."""

import ctypes
import gc
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil
import torch


def begin() -> None:
    """Keep torch to one thread, and say what machine this is."""
    torch.set_num_threads(1)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    print(f"{processor}, {psutil.cpu_count()} cores, Python {platform.python_version()}\n")


def resident() -> int:
    """The process's resident bytes, once all that was freed has gone back to the system. Needs glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def alternate(
    calls: Mapping[str, Callable[[], object]], rounds: int = 15, seconds: float = 0.02
) -> dict[str, float]:
    """The median microseconds of each call. They take turns, each for `seconds` and at least three calls."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            turn: list[float] = []
            while len(turn) < 3 or sum(turn) < seconds:
                start = perf_counter()
                call()
                turn.append(perf_counter() - start)
            times[name].append(median(turn))
    return {name: 1e6 * median(each) for name, each in times.items()}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 20 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(_cell, row)) + " |")
    print(flush=True)
