"""Large fields and vector observations: `python -m benchmarks.columns`.

The fields are DreamerV3's latents: 8,192 floats that came from bfloat16, and 32 one-hot rows of 64. Bytes are
the growth in the process's resident size, of a bank whose observation is one number. The plain arrays hold
float32, and are given the same ids. The vectors are random, in episodes of 200 steps.
"""

import argparse
from time import perf_counter
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.measure import alternate, begin, resident, table
from replaybank import Bank, CompressedReplayBuffer

ONE = spaces.Discrete(2)
LATENTS = {
    "deter": spaces.Box(-np.inf, np.inf, (8192,), np.float32),
    "stoch": spaces.Box(0, 1, (32, 64), np.float32),
}
STATE = spaces.Box(-np.inf, np.inf, (100,), np.float32)
JOINTS = spaces.Box(-1, 1, (6,), np.float32)
EPISODE = 200
BATCH = 16, 64


def latents(rng: np.random.Generator, *lead: int) -> dict[str, np.ndarray]:
    deter = torch.from_numpy(rng.standard_normal((*lead, 8192), np.float32)).bfloat16().float().numpy()
    return {"deter": deter, "stoch": np.eye(64, dtype=np.float32)[rng.integers(0, 64, (*lead, 32))]}


def building() -> list[Any]:
    Bank(10, ONE, ONE, fields=LATENTS)  # imports
    before = resident()
    start = perf_counter()
    bank = Bank(5_000_000, spaces.Box(0, 255, (64, 64, 3), np.uint8), ONE, fields=LATENTS)
    return [bank.capacity, 1e3 * (perf_counter() - start), (resident() - before) / 1e6]


def with_latents(steps: int) -> list[Any]:
    rng = np.random.default_rng(0)
    episode = latents(rng, EPISODE)
    zeros = np.zeros(EPISODE + 1, int)
    before = resident()
    bank = Bank(steps, ONE, ONE, fields=LATENTS, seed=0)
    for _ in range(steps // EPISODE):
        bank.add_episode(zeros, zeros[1:], zeros[1:], terminated=True, **episode)
    size = (resident() - before) / steps
    plain = {name: np.concatenate([values] * (steps // EPISODE)) for name, values in episode.items()}
    new = latents(rng, *BATCH)

    def ids() -> np.ndarray:
        return rng.integers(0, steps - BATCH[1], (BATCH[0], 1)) + np.arange(BATCH[1])

    def gather() -> list[np.ndarray]:
        wanted = ids()
        return [values[wanted] for values in plain.values()]

    def scatter() -> None:
        wanted = ids()
        for name, values in plain.items():
            values[wanted] = new[name]

    calls = {
        "sample": lambda: bank.sample_sequences(*BATCH),
        "gather": gather,
        "update": lambda: bank.update(ids(), **new),
        "scatter": scatter,
    }
    times = alternate(calls)
    return [size, bank.nbytes / steps, times["sample"] / times["gather"], times["update"] / times["scatter"]]


def with_vectors(name: str, steps: int) -> float:
    """The bytes of a transition."""
    rng = np.random.default_rng(0)
    action = np.zeros((1, *JOINTS.shape), np.float32)
    classes = {"SB3": ReplayBuffer, "SB3's class": CompressedReplayBuffer}
    before = resident()
    arguments = steps, STATE, JOINTS
    target: Any = classes[name](*arguments, "cpu") if name in classes else Bank(*arguments)
    for _ in range(steps // EPISODE):
        states = rng.standard_normal((EPISODE + 1, 1, *STATE.shape), np.float32)
        for step, reward in enumerate(rng.random((EPISODE, 1))):
            action[:] = states[step, :, :6]
            done = np.array([step == EPISODE - 1])
            if name in classes:
                target.add(states[step], states[step + 1], action, reward, done, [{}])
            else:
                target.add(states[step, 0], action[0], reward[0], states[step + 1, 0], done[0], False)
    return (resident() - before) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="with latents; a tenth of the vectors'")
    args = parser.parse_args()
    begin()
    table(["an empty bank with latents: capacity", "ms", "MB"], [building()])
    ratios = ["16 × 64 steps, time ÷ plain arrays'", "their update, likewise"]
    table(["latents: bytes a step", "nbytes", *ratios], [with_latents(args.steps)])
    with_vectors("SB3's class", EPISODE)  # imports
    sizes = {name: with_vectors(name, 10 * args.steps) for name in ("SB3", "SB3's class", "Bank")}
    rows = [[name, size, size / sizes["SB3"]] for name, size in sizes.items()]
    table(["100 floats", "bytes a step", "÷ SB3's"], rows)


if __name__ == "__main__":
    main()
