"""Memory and sampling beside TorchRL's storages, on Atari: `python -m benchmarks.torchrl_storage`.

Memory is the growth in the resident size of a fresh process that fills one storage. `LazyTensorStorage` and
ours take the same TensorDicts. `CompressedListStorage` is set up as in `benchmarks.peers`, which is its most
frugal exact setting; it is not timed, since it cannot give slices. The timings take turns in one process, on
one thread, before the other processes start.
"""

import argparse
import logging
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice, product
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RandomSampler, SliceSampler, TensorDictReplayBuffer
from tqdm import tqdm

from benchmarks import streams
from benchmarks.measure import alternate, begin, resident, table
from benchmarks.replay import filled as filled_peer
from replaybank.adapters.torchrl import CompressedStorage

OURS, PLAIN, COMPRESSED = "replaybank", "LazyTensorStorage", "CompressedListStorage"
STORAGES = {OURS: CompressedStorage, PLAIN: LazyTensorStorage}
SAMPLERS = {"RandomSampler": RandomSampler, "SliceSampler, 8 steps": partial(SliceSampler, slice_len=8)}
BATCHES, STEPS_PER_EXTEND, WARM_UP = (32, 256), 100, 300
Results = dict[str, dict[str, float]]  # by game, then by storage

logging.getLogger("torchrl").setLevel(logging.WARNING)


def collected(stream: streams.Stream, size: int) -> Iterator[TensorDict]:
    """The first steps of the play, with the keys that a collector gives them."""
    steps = islice(stream.transitions(), size)
    episodes = iter(np.cumsum(stream.dones) - stream.dones)
    while part := [(*step[:5], [next(episodes)]) for step in islice(steps, STEPS_PER_EXTEND)]:
        columns = (torch.from_numpy(np.concatenate(column)) for column in zip(*part, strict=True))
        pixels, next_pixels, action, reward, done, episode = columns
        flags = dict.fromkeys(("done", "terminated", "truncated"), torch.zeros_like(done[:, None]))
        ended = dict.fromkeys(("done", "terminated"), done[:, None])
        yield TensorDict(
            pixels=pixels,
            action=action,
            collector={"traj_ids": episode},
            next=flags | ended | {"pixels": next_pixels, "reward": reward[:, None]},
            batch_size=[len(part)],
            **flags,
        )


def filled(name: str, stream: streams.Stream, size: int) -> Any:
    if name == COMPRESSED:
        return filled_peer("TorchRL", stream, size=size)
    buffer = TensorDictReplayBuffer(storage=STORAGES[name](size))
    for data in collected(stream, size):
        buffer.extend(data)
    return buffer


def bytes_per_step(game: str, name: str, steps: int, size: int) -> float:
    torch.set_num_threads(1)
    stream = streams.load(game, steps)
    filled(name, stream, min(size, WARM_UP)).sample(32)  # imports and compiles
    before = resident()
    buffer = filled(name, stream, size)
    grown = resident() - before
    del buffer
    return grown / size


def memory(games: list[str], steps: int, size: int, processes: int) -> Results:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.torchrl_storage"])
    results: Results = {game: {} for game in games}
    with ProcessPoolExecutor(processes, context, max_tasks_per_child=1) as pool:
        cases = product(games, (OURS, PLAIN, COMPRESSED))
        futures = {case: pool.submit(bytes_per_step, *case, steps, size) for case in cases}
        for (game, name), future in tqdm(futures.items(), disable=None, leave=False):
            results[game][name] = future.result()
    return results


def sample_times(stream: streams.Stream, size: int) -> dict[str, dict[str, float]]:
    storages = {name: filled(name, stream, size).storage for name in STORAGES}
    times = {}
    for (title, sampler), batch in product(SAMPLERS.items(), BATCHES):
        calls = {
            name: TensorDictReplayBuffer(storage=storage, sampler=sampler(), batch_size=batch).sample
            for name, storage in storages.items()
        }
        times[f"sample({batch}), {title}, µs"] = alternate(calls, rounds=7)
    return times


def report(title: str, results: Results) -> None:
    names = list(next(iter(results.values())))
    means = {name: geometric_mean(row[name] for row in results.values()) for name in names}
    rows = [
        [game, *row.values(), *(row[name] / row[OURS] for name in names[1:])]
        for game, row in (results | {"geometric mean": means}).items()
    ]
    table([title, *names, *(f"{name} / {OURS}" for name in names[1:])], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=streams.TEN_GAMES)
    parser.add_argument("--steps", type=int, default=30_000, help="of recorded play")
    parser.add_argument("--fill", type=int, help="use only this many of them")
    parser.add_argument("--processes", type=int, default=2, help="that measure memory at the same time")
    args = parser.parse_args()
    size = min(args.fill or args.steps, args.steps)
    begin()
    times = {}
    for game in tqdm(args.games, disable=None, leave=False):  # first, so that no two processes record a game
        times[game] = sample_times(streams.load(game, args.steps), size)
        resident()  # frees the storages, which are in reference cycles
    for title in times[args.games[0]]:
        report(title, {game: each[title] for game, each in times.items()})
    report("resident bytes per step", memory(args.games, args.steps, size, args.processes))


if __name__ == "__main__":
    main()
