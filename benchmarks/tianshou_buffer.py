"""Memory and speed beside Tianshou's most frugal buffer: `python -m benchmarks.tianshou_buffer`.

That one keeps a single frame a step and no next observation. Both buffers are filled with the same
real play, and every array that either holds is counted.
"""

import argparse
from statistics import geometric_mean, median
from time import perf_counter

import numpy as np
from tianshou.data import Batch, VectorReplayBuffer
from tqdm import tqdm

from benchmarks import streams
from replaybank.adapters.tianshou import CompressedVectorReplayBuffer

FRUGAL = {"stack_num": streams.STACK, "ignore_obs_next": True, "save_only_last_obs": True}
BATCHES = (32, 256)


def tianshou_bytes(buffer):
    sizes = [each._indices.nbytes for each in (buffer, *buffer.buffers)]
    buffer._meta.apply_values_transform(lambda array: sizes.append(array.nbytes))
    return sum(sizes)


def timed(function, *arguments):
    start = perf_counter()
    function(*arguments)
    return (perf_counter() - start) * 1e6


def measure(game, args):
    """For each figure, Tianshou's and ours."""
    n_envs = args.n_envs
    rows = min(args.steps, args.fill or args.steps) // n_envs
    theirs = VectorReplayBuffer(rows * n_envs, n_envs, **FRUGAL)
    ours = CompressedVectorReplayBuffer(rows * n_envs, n_envs, **FRUGAL if args.frugal else {})
    steps, adds = streams.load(game, args.steps).transitions(n_envs), []
    for _, (obs, next_obs, actions, rewards, dones, _) in zip(range(rows), steps, strict=False):
        flags = {"terminated": dones, "truncated": np.zeros_like(dones)}
        batch = Batch(obs=obs, obs_next=next_obs, act=actions, rew=rewards, **flags)
        adds.append([timed(buffer.add, batch) for buffer in (theirs, ours)])

    figures = [[tianshou_bytes(theirs) / len(theirs), ours.nbytes / len(ours)]]
    for size in BATCHES:
        times = [[timed(buffer.sample, size) for buffer in (theirs, ours)] for _ in range(args.repeats)]
        figures.append([median(column) for column in zip(*times, strict=True)])
    return [*figures, [median(column) for column in zip(*adds, strict=True)]]


def row(name, figures):
    cells = (f"{theirs:,.0f} | {ours:,.0f} | {theirs / ours:.1f}×" for theirs, ours in figures)
    return f"| {name} | {' | '.join(cells)} |"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=streams.TEN_GAMES)
    parser.add_argument("--steps", type=int, default=30_000, help="of recorded play")
    parser.add_argument("--fill", type=int, help="use only this many of them")
    parser.add_argument("--n-envs", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--frugal", action="store_true", help="give our buffer Tianshou's frugal options too")
    args = parser.parse_args(argv)

    results = {game: measure(game, args) for game in tqdm(args.games, disable=None, leave=False)}
    titles = ["bytes a transition", *(f"sample({size}), µs" for size in BATCHES), "add, µs"]
    print(
        f"| {args.n_envs} environments |"
        + "".join(f" {title}: Tianshou | ours | ratio |" for title in titles)
    )
    print("|---|" + "--:|" * 3 * len(titles))
    for game, figures in results.items():
        print(row(game, figures))
    print(row("geometric mean", np.apply_along_axis(geometric_mean, 0, np.array([*results.values()]))))


if __name__ == "__main__":
    main()
