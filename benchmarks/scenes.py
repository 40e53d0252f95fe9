"""Size and speed on colour and 3D scenes, beside the peers: `python -m benchmarks.scenes`.

Bytes are a buffer's own count of all that it holds, after one pass over the recorded play; for the peers that
compress, they are the records alone. Sampling is timed with each scene repeated in its six channel orders, so
that the plain arrays do not fit in the cache. Times are in microseconds, on one thread unless marked.
"""

import argparse
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, permutations
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces

from benchmarks import streams
from benchmarks.measure import alternate, begin, table
from benchmarks.peers import PEERS
from benchmarks.streams import Stream
from replaybank import Bank, CompressedReplayBuffer

OURS, EXTRA, TORCHRL = "replaybank", "sb3-extra-buffers", "TorchRL"
BATCH, SEQUENCES = 256, (16, 64)
DOOM_STEPS = 1500
MANY, MANY_STEPS = (1024, 4096), 24
LAYOUTS = {
    "channel-first": (1, False),
    "channel-last": (1, True),
    "three stacked, first": (3, False),
    "three stacked, last": (3, True),
}
Row = dict[str, float]


def load(name: str) -> Stream:
    if name in streams.SENSORS:
        return streams.load(name, streams.SENSOR_STEPS[name.rpartition("-")[2]])
    return streams.load(name, 5000 if name in streams.DOOM else streams.SCENE_STEPS)


def recoloured(stream: Stream) -> list[Stream]:
    return [
        replace(stream, frames=stream.frames[:, order], last_frames=stream.last_frames[:, order])
        for order in permutations(range(3))
    ]


def fill(buffer: Any, steps: Iterable[tuple[Any, ...]]) -> list[float]:
    """Add the steps, and give the seconds that each took."""
    times = []
    for step in steps:
        start = perf_counter()
        buffer.add(*step)
        times.append(perf_counter() - start)
    return times


def ours(size: int, spaces: Any, n_envs: int = 1, threads: int = 1) -> Any:
    return CompressedReplayBuffer(size, *spaces, "cpu", n_envs, threads=threads)


def bytes_each(name: str, buffer: Any, steps: int) -> float:
    if name == OURS:
        return buffer.nbytes / steps
    if name == EXTRA:
        return (
            sum(map(len, [*buffer.observations.flat[:steps], *buffer.next_observations.flat[:steps]])) / steps
        )
    if name == TORCHRL:
        return buffer.buffer.storage.bytes() / steps
    return 2 * buffer.observations[0].nbytes


def bank_of(plays: list[Stream], stack: int, steps: int, threads: int) -> Bank:
    bank = Bank(len(plays) * steps, *plays[0].stacked_spaces(stack), seed=0, threads=threads)
    for play in plays:
        for obs, next_obs, action, reward, done, _ in islice(play.transitions(stack=stack), steps):
            bank.add(obs[0], action[0], reward[0], next_obs[0], done[0], False)
    return bank


def beside_peers(name: str) -> dict[str, Row]:
    """Bytes, `sample` and sequences. ViZDoom is stacked by four, and is large enough as it is."""
    stream, is_doom = load(name), name in streams.DOOM
    stack, steps = (streams.STACK, DOOM_STEPS) if is_doom else (1, streams.SCENE_STEPS)
    plays, forms = [stream] if is_doom else recoloured(stream), stream.stacked_spaces(stack)
    size, sizes, buffers = len(plays) * steps, {}, {}
    for peer, make in {OURS: ours, **{peer: PEERS[peer] for peer in ("SB3", EXTRA, TORCHRL)}}.items():
        buffers[peer] = make(size, forms)
        for play in plays:
            fill(buffers[peer], islice(play.transitions(stack=stack), steps))
            sizes.setdefault(peer, bytes_each(peer, buffers[peer], steps))
    alone = ours(steps, forms)  # so that it is not charged for the empty rows of a larger buffer
    fill(alone, islice(stream.transitions(stack=stack), steps))
    sizes[OURS] = bytes_each(OURS, alone, steps)
    if not is_doom:
        sizes["one deflate stream"] = (
            len(zlib.compress(stream.frames.transpose(0, 2, 3, 1).tobytes())) / steps
        )
    samples = alternate(
        {peer: partial(each.sample, BATCH) for peer, each in buffers.items()}, rounds=1 if is_doom else 5
    )

    plain, rng = buffers["SB3"].observations[:, 0], np.random.default_rng(0)
    banks = [bank_of(plays, stack, steps, threads) for threads in (1, 2)]
    calls = {
        "NumPy gather": lambda: plain[
            rng.integers(size - SEQUENCES[1], size=(SEQUENCES[0], 1)) + np.arange(SEQUENCES[1])
        ]
    }
    for threads, bank in enumerate(banks, 1):
        calls[f"sequences {threads}"] = partial(bank.sample_sequences, *SEQUENCES, cross_episodes=True)
        calls[f"batch {threads}"] = partial(bank.sample, BATCH)
    times = alternate(calls, rounds=3 if is_doom else 9)
    buffers[OURS].threads = banks[1].threads = None
    by_default = {}
    for batch in (32, BATCH):
        samplers = {"SB3": buffers["SB3"], "SB3's class": buffers[OURS], "Bank": banks[1]}
        found = alternate({name: partial(each.sample, batch) for name, each in samplers.items()}, rounds=9)
        theirs = found.pop("SB3")
        by_default |= {f"{name}, {batch}": time / theirs for name, time in found.items()}
    return {
        "sample with the default threads, time ÷ SB3's": by_default,
        "bytes a transition": sizes,
        f"sample({BATCH})": samples | {"ours ÷ SB3's": samples[OURS] / samples["SB3"]},
        "16 × 64 steps": {
            OURS: times["sequences 1"],
            "NumPy gather": times["NumPy gather"],
            "ours ÷ NumPy's": times["sequences 1"] / times["NumPy gather"],
        },
        "speed on two threads ÷ on one": {
            kind: times[f"{kind} 1"] / times[f"{kind} 2"] for kind in ("batch", "sequences")
        },
    }


def sensors(name: str) -> dict[str, Row]:
    """Depth and segmentation. zstd is charged for one frame a transition, and for nothing else."""
    stream = load(name)
    steps, forms = len(stream.dones), stream.stacked_spaces(1)
    buffers = {OURS: ours(steps, forms), "SB3": PEERS["SB3"](steps, forms)}
    for buffer in buffers.values():
        fill(buffer, stream.transitions(stack=1))
    size = buffers[OURS].nbytes / steps
    packed = sum(len(zstandard.compress(frame.data, 3)) for frame in stream.frames[:steps]) / steps
    times = alternate({peer: partial(each.sample, 32) for peer, each in buffers.items()}, rounds=5)
    ratios = {"ours ÷ zstd's": size / packed, "sample(32), time ÷ SB3's": times[OURS] / times["SB3"]}
    return {"bytes of depth and objects": {OURS: size, "zstd, level 3": packed} | ratios}


def layouts(name: str) -> dict[str, Row]:
    stream, sizes = load(name), {}
    forms = {form: (stream, *options) for form, options in LAYOUTS.items()} | {
        "float32": (stream.scaled(), 1, False)
    }
    for form, (play, stack, last) in forms.items():
        buffer = ours(len(play.dones), play.stacked_spaces(stack, last))
        fill(buffer, play.transitions(1, stack, last))
        sizes[form] = buffer.nbytes / len(play.dones)
    return {"bytes by layout": sizes | {"greatest ÷ least": max(sizes.values()) / min(sizes.values())}}


def crowd(stream: Stream, n_envs: int, steps: int) -> Iterator[tuple[Any, ...]]:
    """Many environments from one recording. Each has a tint of its own, so that none repeats another."""
    at = np.arange(n_envs) * (len(stream.dones) - steps) // n_envs
    tints = np.zeros((n_envs, 3, 1, 1), np.uint8)
    tints[:, 0, 0, 0], tints[:, 1, 0, 0] = np.divmod(np.arange(n_envs), 64)
    obs, infos = stream.frames[at] + tints, [{}] * n_envs
    for step in range(steps):
        next_obs = stream.frames[at + step + 1] + tints
        yield (
            obs,
            next_obs,
            stream.actions[at + step],
            stream.rewards[at + step],
            np.zeros(n_envs, bool),
            infos,
        )
        obs = next_obs


def many_environments(name: str) -> dict[str, Row]:
    stream, means, slowest, sizes = load(name), {}, {}, {}
    for n_envs in (1, *MANY):
        steps = MANY_STEPS if n_envs > 1 else len(stream.dones)
        buffer = ours(n_envs * steps, stream.stacked_spaces(1), n_envs)
        times, column = fill(buffer, crowd(stream, n_envs, steps)), f"{n_envs:,}"
        means[column], slowest[column] = 1e6 * sum(times) / (n_envs * steps), 1e3 * max(times)
        sizes[column] = buffer.nbytes / (n_envs * steps)
    return {
        "add, a transition, by environments": means,
        "slowest add, ms, by environments": slowest,
        "bytes a transition, by environments": sizes,
    }


def noise(name: str) -> dict[str, Row]:
    """Fresh noise in both observations, on the second lap of the ring."""
    (size, *shape), rng = map(int, re.findall(r"\d+", name)), np.random.default_rng(0)
    forms = spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)
    rest = np.zeros(1, np.int64), np.zeros(1), np.zeros(1, bool), [{}]
    buffers, row = {OURS: ours(size, forms), "SB3": PEERS["SB3"](size, forms)}, {}
    for peer, buffer in buffers.items():
        steps = ((*rng.integers(0, 256, (2, 1, *shape), np.uint8), *rest) for _ in range(2 * size))
        row[peer] = 1e6 * sum(fill(buffer, steps)[size:]) / size
    plain = size * bytes_each("SB3", buffers["SB3"], size)
    return {
        "add of noise": row
        | {"ours ÷ SB3's": row[OURS] / row["SB3"], "bytes ÷ SB3's": buffers[OURS].nbytes / plain}
    }


PARTS: dict[str, tuple[Callable[[str], dict[str, Row]], tuple[str, ...]]] = {
    "scenes": (beside_peers, streams.SCENES),
    "doom": (beside_peers, streams.DOOM),
    "sensors": (sensors, streams.SENSORS),
    "layouts": (layouts, streams.SCENES),
    "many": (many_environments, streams.SCENES),
    "noise": (noise, tuple(f"{n} of {shape}" for n in (2000, 50_000) for shape in ("3×64×64", "4×84×84"))),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument(
        "--only", nargs="+", choices=list(dict.fromkeys(chain(*(names for _, names in PARTS.values()))))
    )
    args = parser.parse_args()
    begin()
    for measure, names in map(PARTS.get, args.parts):
        results = {name: measure(name) for name in names if name in (args.only or names)}
        for title, columns in next(iter(results.values()), {}).items():
            rows = {name: each[title] for name, each in results.items()}
            rows["geometric mean"] = {
                key: geometric_mean(row[key] for row in rows.values()) for key in columns
            }
            table([title, *columns], [[name, *row.values()] for name, row in rows.items()])


if __name__ == "__main__":
    main()
