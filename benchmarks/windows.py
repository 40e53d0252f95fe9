"""Windows, views and hindsight goals, beside `sample`: `python -m benchmarks.windows`."""

from statistics import geometric_mean
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks import streams
from benchmarks.measure import alternate, begin, table
from benchmarks.writers import STEPS, new_bank, steps_of
from replaybank import Bank

NAMES = "Pong", "MsPacman", "Enduro", "walker-walk", "Coinrun"


def filled(name: str, capacity: int, n_envs: int = 1) -> Bank:
    stream = streams.load(name, streams.SCENE_STEPS if name in streams.SCENES else STEPS)
    stack = 1 if name in streams.SCENES else streams.STACK
    bank = new_bank(stream.stacked_spaces(stack), capacity, n_envs, threads=1, seed=0)
    while len(bank) < capacity:
        for step in steps_of(stream, n_envs, stack):
            bank.add(*step)
    return bank


def beside_sample(name: str, size: int, bank: Bank) -> list[Any]:
    view = bank.view(bank.episodes[::10])
    times = alternate(
        {
            "sample": lambda: bank.sample(size),
            "pair": lambda: bank.sample_windows(size, obs=(0, 1)),
            "chunk": lambda: bank.sample_windows(size, obs=(-1, 0), action=range(16)),
            "view": lambda: view.sample(size),
        }
    )
    return [name, size, times["sample"], *(times[key] / times["sample"] for key in ("pair", "chunk", "view"))]


def cameras() -> None:
    """Two parts of one recording stand for two cameras."""
    stream = streams.load("walker-walk", streams.SCENE_STEPS)
    camera, action = stream.stacked_spaces(1)
    bank = new_bank((spaces.Dict(a=camera, b=camera), action), threads=1)
    for obs, action, reward, next_obs, *flags in steps_of(stream, 2, 1):
        bank.add(
            {"a": obs[:1], "b": obs[1:]},
            action[:1],
            reward[:1],
            {"a": next_obs[:1], "b": next_obs[1:]},
            *(x[:1] for x in flags),
        )
    rows = []
    for size in (32, 256):
        times = alternate(
            {
                key: lambda n=size, k=key: bank.sample_windows(n, obs=(-1, 0), keys=list(k))
                for key in ("a", "b", "ab")
            }
        )
        rows.append([size, (times["a"] + times["b"]) / 2 / times["ab"]])
    table(["batch", "one of two cameras ÷ both"], rows)


def growth() -> None:
    rows, rng = [], np.random.default_rng(0)
    for n_envs in (1, 8):
        banks = [filled("MsPacman", size, n_envs) for size in (100_000, 1_000_000)]
        ids = {bank: bank.ids for bank in banks}
        calls = {
            "split": lambda bank: bank.split(0.1),
            "future": lambda bank, ids=ids: bank.future(rng.choice(ids[bank], 256)),
            "sample_windows": lambda bank: bank.sample_windows(256, obs=(-1, 0), action=range(16)),
        }
        for name, call in calls.items():
            small, large = alternate(
                {n: lambda b=bank, c=call: c(b) for n, bank in enumerate(banks)}
            ).values()
            rows.append([name, n_envs, small, large / small])
    table(["MsPacman, batches of 256", "environments", "µs at 100,000", "at a million ÷ that"], rows)


def main() -> None:
    begin()
    banks = {name: filled(name, streams.SCENE_STEPS if name in streams.SCENES else STEPS) for name in NAMES}
    for size in (32, 256):
        rows = [beside_sample(name, size, bank) for name, bank in banks.items()]
        rows.append(["geometric mean", size, *map(geometric_mean, list(zip(*rows, strict=True))[2:])])
        ratios = ["obs=(0, 1) ÷ that", "two observations and 16 actions ÷ that", "a view of a tenth ÷ that"]
        table(["", "batch", "sample, µs", *ratios], rows)
    cameras()
    growth()


if __name__ == "__main__":
    main()
