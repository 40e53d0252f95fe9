"""What only `Bank` does: sequences, writing back, prefetching and a light import.

Run `python -m benchmarks.bank`. Times are in microseconds, on one thread.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from benchmarks import scenes, streams
from benchmarks.measure import alternate, begin, resident, table
from replaybank import Bank

SEQUENCES = 16, 64
HELD = 10_000, 1_000_000
LEARNER_SECONDS = 0.02


def _vectors(steps: int, **options: Any) -> Bank:
    """Eight environments of four floats, in episodes of 200 steps on average."""
    space, rng = spaces.Box(-np.inf, np.inf, (4,)), np.random.default_rng(0)
    bank = Bank(steps, space, spaces.Discrete(2), n_envs=8, autoreset="disabled", seed=0, **options)
    obs, zeros = rng.random((8, 4), np.float32), np.zeros(8, np.int64)
    fields = {name: np.zeros((8, *field.shape), field.dtype) for name, field in bank.fields.items()}
    for _ in range(steps // 8):
        next_obs = rng.random((8, 4), np.float32)
        bank.add(obs, zeros, zeros, next_obs, rng.random(8) < 1 / 200, zeros, **fields)
        obs = next_obs
    return bank


def choosing() -> None:
    """With observations this small, the time is that of choosing the sequences."""
    rows = []
    for prioritized in (False, True):
        banks = [_vectors(steps, prioritized=prioritized) for steps in HELD]
        for cross in (False, True):
            calls = {
                str(len(x)): partial(x.sample_sequences, *SEQUENCES, cross_episodes=cross) for x in banks
            }
            few, many = alternate(calls).values()
            rows.append([f"cross_episodes={cross}, prioritized={prioritized}", few, many, many / few])
    table(["choosing 16 × 64 steps", *(f"of {steps:,}" for steps in HELD), "ratio"], rows)


def writing_back() -> None:
    """A latent state of 1,024 floats for each step. Memory is read over a million one-step updates."""
    field, latent = {"latent": spaces.Box(-1, 1, (1024,))}, np.ones((*SEQUENCES, 1024), np.float32)
    banks = [_vectors(steps, fields=field) for steps in (10_000, 100_000)]
    calls = {str(len(x)): partial(x.update, x.sample_sequences(*SEQUENCES).id, latent=latent) for x in banks}
    times, before = alternate(calls).values(), resident()
    for number in range(1_000_000):
        banks[0].update([number % 10_000], latent=latent[0, :1])
    header = ["update of 16 × 64 steps, in 10,000", "in 100,000", "bytes gained in a million updates"]
    table(header, [[*times, resident() - before]])


def _gather(plain: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    starts = rng.integers(len(plain) - SEQUENCES[1], size=(SEQUENCES[0], 1))
    return plain[starts + np.arange(SEQUENCES[1])]


def atari() -> None:
    rows: dict[str, list[float]] = {}
    for game in streams.TEN_GAMES:
        stream, rows[game] = streams.load(game, 30_000), []
        for stack in (1, streams.STACK):
            bank = scenes.bank_of([stream], stack, len(stream.dones), 1)
            plain = np.concatenate([step[0] for step in stream.transitions(stack=stack)])
            ours, numpy = alternate(
                {
                    "ours": partial(bank.sample_sequences, *SEQUENCES, cross_episodes=True),
                    "NumPy": partial(_gather, plain, np.random.default_rng(0)),
                },
                rounds=9,
            ).values()
            rows[game] += [ours, numpy, ours / numpy]
    rows["geometric mean"] = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    header = [
        f"{what}, {kind}" for kind in ("single frames", "stacks") for what in ("ours", "NumPy", "ratio")
    ]
    table(["16 × 64 steps", *header], [[game, *row] for game, row in rows.items()])


def _learn(weights: torch.Tensor) -> None:
    """Keeps one core busy in torch, as a learner does."""
    end = perf_counter() + LEARNER_SECONDS
    while perf_counter() < end:
        weights @ weights


def prefetching() -> None:
    rows, weights = [], torch.ones(256, 256)
    for name in streams.SCENES:
        bank, row = scenes.bank_of(scenes.recoloured(scenes.load(name)), 1, streams.SCENE_STEPS, 1), []
        for batches in (bank.batches(256), bank.batches(16, length=64, cross_episodes=True)):
            waits = []
            for _ in range(60):
                start = perf_counter()
                next(batches)
                waits.append(perf_counter() - start)
                _learn(weights)
            row.append(100 * float(np.mean(waits[10:])) / LEARNER_SECONDS)
        rows.append([name, *row])
    table(["mean wait, % of a 20 ms step", "256 transitions", "16 × 64 steps"], rows)


def importing() -> None:
    def seconds(code: str) -> float:
        start = perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True)
        return perf_counter() - start

    rounds = [
        (seconds("import replaybank; replaybank.Bank"), seconds("import stable_baselines3")) for _ in range(5)
    ]
    ours, sb3 = map(median, zip(*rounds, strict=True))
    table(["import of Bank, s", "of SB3", "ratio"], [[ours, sb3, ours / sb3]])


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part for part in (choosing, writing_back, atari, prefetching, importing)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parts = parser.parse_args().parts
    begin()
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
