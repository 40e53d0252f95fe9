"""A million real transitions, then a second lap: `python -m benchmarks.full_size`.

The play comes from ale-py's own preprocessing, in recordings of 50,000 steps with a seed each; recording
takes about a quarter of an hour a game, once. The second lap replays the first. That gives it no advantage,
since a dictionary is freed before the play that filled it comes round again.
"""

import argparse
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from tqdm import tqdm

import replaybank
from benchmarks import streams
from benchmarks.measure import alternate, begin, resident, table

PART = 50_000


def peak_rise(action: Any) -> tuple[Any, float, int]:
    """The result of `action`, its seconds, and how far resident memory rose meanwhile."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    start, result = perf_counter(), action()
    seconds = perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return result, seconds, peak - before


def run(game: str, size: int) -> tuple[list[Any], list[Any], list[Any]]:
    first, smaller = streams.load(game, PART, 0, "ale"), {}
    spaces = first.spaces
    for small in (size // 100, size // 10):
        smaller[small] = replaybank.CompressedReplayBuffer(small, *spaces, "cpu", threads=1)
        parts = (streams.load(game, PART, seed, "ale").transitions() for seed in range(size // PART))
        for step in islice((step for part in parts for step in part), small):
            smaller[small].add(*step)
        smaller[small].sample(1)
    del first, parts

    before, slowest, memory = resident(), 0.0, []
    buffer = replaybank.CompressedReplayBuffer(size, *spaces, "cpu", threads=1)
    for _ in range(2):
        for seed in tqdm(range(size // PART), game, disable=None):
            for step in streams.load(game, PART, seed, "ale").transitions():
                start = perf_counter()
                buffer.add(*step)
                slowest = max(slowest, perf_counter() - start)
        memory.append((resident() - before) / 1e6)
    sizes = [game, buffer.nbytes / 1e6, *memory, 1e3 * slowest]

    times = [game]
    for batch_size in (32, 256):
        calls = {str(n): partial(each.sample, batch_size) for n, each in (smaller | {size: buffer}).items()}
        found = list(alternate(calls, seconds=0.05).values())
        times += [*found, found[2] / found[1]]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "snapshot"
        _, saving, saving_rise = peak_rise(partial(buffer.save, path))
        _, loading, loading_rise = peak_rise(partial(replaybank.load, path, "cpu"))
        files = [
            game,
            path.stat().st_size / 1e6,
            saving,
            loading,
            1 + saving_rise / buffer.nbytes,
            loading_rise / buffer.nbytes,
        ]
    return sizes, times, files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=["Breakout", "MsPacman", "Enduro"])
    parser.add_argument("--size", type=int, default=1_000_000, help=f"a multiple of {PART:,}")
    args = parser.parse_args()
    begin()
    sizes, times, files = zip(*(run(game, args.size) for game in args.games), strict=True)
    table(["game", "nbytes, MB", "resident after one lap, MB", "after two, MB", "slowest add, ms"], sizes)
    columns = [*(f"at {args.size // part:,}" for part in (100, 10, 1)), "last two, ratio"]
    table(["µs", *(f"sample({n}) {column}" for n in (32, 256) for column in columns)], times)
    table(
        ["game", "snapshot, MB", "save, s", "load, s", "peak while saving / nbytes", "while loading"], files
    )


if __name__ == "__main__":
    main()
