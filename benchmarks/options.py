"""The cost of each option and the edges of the store, as ratios: `python -m benchmarks.options`."""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import islice
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks import streams
from benchmarks.measure import alternate, begin, table
from replaybank import Bank, CompressedReplayBuffer, CompressedRolloutBuffer

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4)
Rows = Iterator[list[Any]]


def filled(stream: streams.Stream, **options: Any) -> CompressedReplayBuffer:
    buffer = CompressedReplayBuffer(len(stream.dones), *stream.spaces, "cpu", **options)
    for step in stream.transitions():
        buffer.add(*step)
    return buffer


def ten_laps(stream: streams.Stream) -> float:
    """The most memory at any time in ten laps of new play, over that after the first."""
    size = len(stream.dones) // 10
    buffer, sizes = CompressedReplayBuffer(size, *stream.spaces, "cpu"), []
    for count, step in enumerate(stream.transitions(), 1):
        buffer.add(*step)
        if count >= size and (count - size) % 50 == 0:
            sizes.append(buffer.nbytes)
    return max(sizes) / sizes[0]


def rollout_saving(stream: streams.Stream) -> float:
    """How many times smaller PPO's standard rollout is: the least of the stream's first ten."""
    buffer, zeros, savings = CompressedRolloutBuffer(128, *stream.spaces, "cpu", n_envs=8), torch.zeros(8), []
    for obs, _, actions, rewards, dones, _ in islice(stream.transitions(8), 1280):
        buffer.add(obs, actions, rewards, dones, zeros, zeros)
        if buffer.full:
            savings.append(buffer.plain_nbytes / buffer.nbytes)
            buffer.reset()
    return min(savings)


def by_game(games: list[str], steps: int) -> Rows:
    rows = []
    for game in games:
        stream = streams.load(game, steps)
        one, three = filled(stream), filled(stream, n_steps=3)
        times = alternate({"one": partial(one.sample, 32), "three": partial(three.sample, 32)})
        floats = filled(stream.scaled()).nbytes / one.nbytes
        rows.append(
            [
                times["three"] / times["one"],
                three.nbytes / one.nbytes,
                floats,
                ten_laps(stream),
                rollout_saving(stream),
            ]
        )
        yield [game, *rows[-1]]
    yield ["geometric mean", *map(geometric_mean, zip(*rows, strict=True))]


def noise() -> Rows:
    rng, buffer, worst = np.random.default_rng(0), CompressedReplayBuffer(2000, *ATARI, "cpu"), 0
    for _ in range(6000):
        buffer.add(*rng.integers(0, 256, (2, 1, 4, 84, 84), np.uint8), [0], [0], [False], [{}])
        worst = max(worst, buffer.nbytes)
    yield ["uniform noise, most bytes in three laps of 2,000", worst, buffer.plain_nbytes]


def vectors(size: int) -> Rows:
    space, rng = spaces.Box(-1, 1, (17,)), np.random.default_rng(0)
    step = *rng.random((3, 1, 17), np.float32), np.zeros(1, np.float32), np.zeros(1, bool), [{}]
    obs, next_obs, action, reward, done, _ = step
    theirs = ReplayBuffer(size, space, space, "cpu")
    ours = CompressedReplayBuffer(size, space, space, "cpu")
    bank = Bank(size, space, space, n_envs=1, autoreset="disabled")
    single = Bank(size, space, space)
    adds = {
        "SB3's class": partial(ours.add, *step),
        "Bank": partial(bank.add, obs, action, reward, next_obs, done, done),
        "Bank with no n_envs": partial(single.add, obs[0], action[0], 0.0, next_obs[0], False, False),
        "SB3": partial(theirs.add, *step),
    }
    for add in adds.values():
        for _ in range(size):
            add()
    samples = {"SB3's class": ours.sample, "Bank": bank.sample, "SB3": theirs.sample}
    for title, calls in {
        "add": adds,
        "sample(256)": {n: partial(x, 256) for n, x in samples.items()},
    }.items():
        times = alternate(calls)
        peer = times.pop("SB3")
        for name, time in times.items():
            yield [f"17 floats, {title} in {name}, µs", time, peer]


def priorities(size: int) -> Rows:
    space, rng, n_envs = spaces.Box(0, 1, (4,)), np.random.default_rng(0), 1000
    ours = CompressedReplayBuffer(size, space, spaces.Discrete(2), "cpu", n_envs, prioritized=True)
    fields = {
        "obs": {"shape": 4},
        "next_obs": {"shape": 4},
        "act": {"dtype": np.int64},
        "rew": {},
        "done": {},
    }
    theirs = cpprb.PrioritizedReplayBuffer(size, fields)
    for _ in range(size // n_envs):
        obs, zeros = rng.random((n_envs, 4), np.float32), np.zeros(n_envs, np.int64)
        ours.add(obs, obs, zeros, zeros, zeros, [{}] * n_envs)
        theirs.add(obs=obs, next_obs=obs, act=zeros, rew=zeros, done=zeros)
    errors = rng.exponential(size=size)
    for buffer in (ours, theirs):
        buffer.update_priorities(np.arange(size), errors)

    def their_step() -> Any:
        batch = theirs.sample(32)
        theirs.update_priorities(batch.pop("indexes"), errors[:32])
        return [torch.from_numpy(array) for array in batch.values()]

    times = alternate(
        {"ours": lambda: ours.update_priorities(ours.sample(32).indices, errors[:32]), "cpprb": their_step}
    )
    yield [f"sample and update 32 of {size:,} priorities, µs (peer: cpprb)", *times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=streams.TEN_GAMES)
    parser.add_argument("--steps", type=int, default=30_000)
    args = parser.parse_args()
    begin()
    header = ["game", "3 steps / 1, time", "3 steps / 1, bytes", "float32 / uint8, bytes", "ten laps / one"]
    table([*header, "SB3's rollout / ours"], by_game(args.games, args.steps))
    rows = [*noise(), *vectors(100_000), *priorities(1_000_000)]
    table(["case", "replaybank", "peer (SB3)", "ratio"], [[*row, row[1] / row[2]] for row in rows])
    start = perf_counter()
    empty = CompressedReplayBuffer(1_000_000, *ATARI, "cpu")
    print(f"An empty million: built in {1e3 * (perf_counter() - start):.1f} ms, {empty.nbytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
