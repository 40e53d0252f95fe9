"""Memory, sampling and adding on real play, beside the peers: `python -m benchmarks.replay`.

Each buffer is filled once, alone, and its memory is the growth in the process's resident size. The timings
then take turns in one process, on one thread. `add` is timed on the second lap, when SB3 no longer pays for
fresh pages and we pay for freeing; it is a mean over 100 steps, so that our occasional upkeep counts.
"""

import argparse
import warnings
from collections import defaultdict
from functools import partial
from itertools import islice
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import numpy as np
from tqdm import tqdm

from benchmarks import streams
from benchmarks.measure import alternate, begin, resident, table
from benchmarks.peers import PEERS

OURS, FILL = "replaybank", "only filling the output"
THREADED = "replaybank, two threads"
RECORDS = "sb3-extra-buffers, records alone"
VECTORISED = (OURS, "Bank", "SB3", "sb3-extra-buffers")
Figures = dict[str, dict[str, float]]  # by measure, then by peer


def filled(
    name: str, stream: streams.Stream, n_envs: int = 1, size: int | None = None, **options: Any
) -> Any:
    size = size or len(stream.dones)
    buffer = PEERS[name](size, stream.spaces, *([n_envs] if n_envs > 1 else []), **options)
    for step in islice(stream.transitions(n_envs), size // n_envs):
        buffer.add(*step)
    return buffer


def add_times(buffers: dict[str, Any], steps: Any) -> dict[str, float]:
    times = defaultdict(list)
    for _ in range(20):
        turn = list(islice(steps, 100))
        for name, buffer in buffers.items() if turn else ():
            spent = 0.0
            for obs, next_obs, *rest in turn:
                obs = obs.copy()  # so both are in the cache, as when an environment has just made them
                next_obs = next_obs.copy()
                start = perf_counter()
                buffer.add(obs, next_obs, *rest)
                spent += perf_counter() - start
            times[name].append(1e6 * spent / len(turn))
    return {name: median(each) for name, each in times.items()}


def run(stream: streams.Stream, names: list[str]) -> Figures:
    figures: Figures = defaultdict(dict)
    buffers, steps = {}, len(stream.dones)
    for name in names:
        filled(name, stream, size=300).sample(32)  # imports
        before = resident()
        buffers[name] = filled(name, stream)
        figures["bytes"][name] = (resident() - before) / steps
    figures["bytes"]["replaybank, nbytes"] = buffers[OURS].nbytes / steps
    if extra := buffers.get("sb3-extra-buffers"):  # zstd's bindings leave spare room behind each record
        records = sum(map(len, [*extra.observations.flat, *extra.next_observations.flat]))
        figures["bytes"][RECORDS] = records / steps

    space, threaded = stream.spaces[0], filled(OURS, stream)
    threaded.threads = 2
    for size in (32, 256):
        calls = {name: partial(buffer.sample, size) for name, buffer in buffers.items()}
        calls[THREADED] = partial(threaded.sample, size)
        calls[FILL] = lambda size=size: np.empty(2 * size * space.low.nbytes, np.uint8).fill(1)
        figures[f"sample({size})"] = alternate(calls, rounds=9)
    calls = {"SB3": partial(buffers["SB3"].sample, 32)}
    for name in (OURS, "Bank"):
        calls[name] = partial(filled(name, stream, prioritized=True, n_steps=3).sample, 32)
    with warnings.catch_warnings(action="ignore"):  # that no priority is updated
        figures["sample(32), ours with priorities and three steps,"] = alternate(calls, rounds=9)
    figures["add"] = add_times(buffers, stream.transitions())
    buffers = {name: filled(name, stream, 8, min(steps, 4000)) for name in VECTORISED if name in names}
    figures["add, 8 environments"] = add_times(buffers, islice(stream.transitions(8), 1000))
    return figures


def report(results: dict[str, Figures]) -> Figures:
    """Print a table for each measure, and give the geometric means over the Atari games."""
    atari = [figures for game, figures in results.items() if game not in streams.DOOM]
    means: Figures = {}
    for measure, first in next(iter(results.values())).items():
        rows = {game: figures[measure] for game, figures in results.items()}
        if atari:
            means[measure] = {name: geometric_mean(each[measure][name] for each in atari) for name in first}
            rows["geometric mean, Atari"] = means[measure]
        unit = "per transition" if measure == "bytes" else "in microseconds"
        lines = [[game, *row.values(), row["SB3"] / row[OURS]] for game, row in rows.items()]
        table([f"{measure} {unit}", *first, "SB3 / replaybank"], lines)
    return means


def draw(means: Figures, path: str) -> None:
    from matplotlib.figure import Figure

    titles = {
        "bytes": "Bytes per transition",
        "sample(32)": "sample(32), µs",
        "sample(256)": "sample(256), µs",
    }
    if (
        RECORDS in means["bytes"]
    ):  # the kinder figure: how much of its spare room is resident depends on malloc
        means = means | {"bytes": means["bytes"] | {"sb3-extra-buffers": means["bytes"][RECORDS]}}
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    names = [name for name in PEERS if name in means["bytes"] and name != "Bank"][::-1]
    for axes, (measure, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
        values = [means[measure][name] for name in names]
        bars = axes.barh(names, values, color=["#1f6fb2" if name == OURS else "#b0b7bf" for name in names])
        axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3)
        axes.set(title=title, xlim=(0, 1.25 * max(values)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Geometric mean over the Atari games. Shorter is better.", fontsize=9)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=streams.TEN_GAMES + streams.DOOM)
    parser.add_argument("--steps", type=int, default=30_000, help="of each Atari game; ViZDoom gets a sixth")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS)[3:], default=list(PEERS)[3:])
    parser.add_argument("--chart", help="write a PNG of the means here")
    args = parser.parse_args()
    begin()
    results = {}
    for game in tqdm(args.games, disable=None):
        stream = streams.load(game, args.steps // 6 if game in streams.DOOM else args.steps)
        results[game] = run(stream, [OURS, "Bank", "SB3", *args.peers])
    means = report(results)
    if args.chart:
        draw(means, args.chart)


if __name__ == "__main__":
    main()
