"""The time from `sample` to finished tensors on a GPU, and the GPU's memory: `python -m benchmarks.gpu`.

Four buffers hold the same real play and take turns. Before each timed `sample`, a buffer is given four new
transitions, as in DQN, so our time includes sending them. `--device cpu` only checks that the script works.
"""

import argparse
import time
from itertools import islice
from statistics import median

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from tqdm import tqdm

from benchmarks import streams
from replaybank import CompressedReplayBuffer
from replaybank.storage.device.transfer import find_device

ADDS_PER_SAMPLE = 4
OURS = "ours, on the device"
GOALS = {32: 2, 256: 10}  # times as fast as SB3


class Uncompressed:
    """The fastest kind of buffer: whole transitions in tensors on the device, and indices drawn there."""

    def __init__(self, size, space, device):
        dtype = th.from_numpy(np.empty(0, space.dtype)).dtype
        forms = [(space.shape, dtype)] * 2 + [((1,), th.int64), ((1,), th.float32), ((1,), th.float32)]
        self.columns = [th.zeros((size, *shape), dtype=kind, device=device) for shape, kind in forms]
        self.size, self.count, self.device = size, 0, device

    def add(self, *transition):
        for column, values in zip(self.columns, transition[:-1], strict=True):
            column[self.count % self.size] = th.as_tensor(values[0])
        self.count += 1

    def sample(self, batch_size):
        slots = th.randint(min(self.count, self.size), (batch_size,), device=self.device)
        return [column.index_select(0, slots) for column in self.columns]


def endless(stream):
    while True:
        yield from stream.transitions()


def wait_for(device):
    if device.type != "cpu":
        getattr(th, device.type).synchronize(*[device] * (device.type == "cuda"))


def microseconds(buffer, transitions, batch_size, calls, device):
    times = []
    for _ in range(calls):
        for transition in islice(transitions, ADDS_PER_SAMPLE):
            buffer.add(*transition)
        wait_for(device)
        start = time.perf_counter()
        buffer.sample(batch_size)
        wait_for(device)
        times.append(1e6 * (time.perf_counter() - start))
    return median(times)


def speed_rows(game, stream, args, device):
    arguments = args.steps, *stream.spaces, device
    buffers = {
        "SB3": ReplayBuffer(*arguments),
        "ours, on the host": CompressedReplayBuffer(*arguments),
        "uncompressed": Uncompressed(args.steps, stream.spaces[0], device),
        OURS: CompressedReplayBuffer(*arguments, storage_device=device),
    }
    for transition in stream.transitions():
        for buffer in buffers.values():
            buffer.add(*transition)
    feeds = {name: endless(stream) for name in buffers}
    for batch_size in args.batches:
        rounds = [
            {
                name: microseconds(each, feeds[name], batch_size, args.calls, device)
                for name, each in buffers.items()
            }
            for _ in range(1 + args.rounds)  # the first only warms up
        ]
        times = {name: median(each[name] for each in rounds[1:]) for name in buffers}
        goal = f" (goal {GOALS[batch_size]})" if batch_size in GOALS else ""
        ratios = f"{times['SB3'] / times[OURS]:.2f}{goal}", f"{times[OURS] / times['uncompressed']:.2f}"
        yield game, batch_size, *(f"{each:,.0f}" for each in times.values()), *ratios


def memory_row(game, stream, args, device):
    buffer = CompressedReplayBuffer(args.size, *stream.spaces, device, storage_device=device)
    if device.type == "cuda":
        th.cuda.empty_cache()
        th.cuda.reset_peak_memory_stats(device)
    for step, transition in enumerate(islice(endless(stream), args.size), 1):
        buffer.add(*transition)
        if step % 1000 == 0 or step == args.size:
            buffer.sample(32)
    peak = f"{th.cuda.max_memory_reserved(device) / 1e6:,.0f}" if device.type == "cuda" else "-"
    return game, f"{args.size:,}", f"{buffer.memory_report()['device copy'] / 1e6:,.1f}", peak


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--games", nargs="+", default=streams.TEN_GAMES)
    parser.add_argument(
        "--steps", type=int, default=30_000, help="of play, and the size of the timed buffers"
    )
    parser.add_argument("--size", type=int, default=1_000_000, help="of the buffer whose memory is measured")
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 256, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=30, help="in each round")
    args = parser.parse_args(argv)
    try:
        device = find_device(args.device)
    except ValueError:
        raise SystemExit(
            f"This benchmark needs a GPU, and torch finds no {args.device!r}. --device cpu only tests it."
        ) from None

    speed, memory = [], []
    for game in tqdm(args.games, disable=None):
        stream = streams.load(game, args.steps)
        speed += speed_rows(game, stream, args, device)
        memory.append(memory_row(game, stream, args, device))
    print(f"{th.cuda.get_device_name(device) if device.type == 'cuda' else device}, torch {th.__version__}")
    names = ["SB3", "ours, on the host", "uncompressed", OURS, "SB3 / ours", "ours / uncompressed (goal 2)"]
    print_table("Microseconds for one `sample`", ["game", "batch", *names], speed)
    print_table(
        f"MB on the device (goal: under 1,000 for a million). The {args.steps:,} steps of play are repeated, "
        "so new play may take more.",
        ["game", "transitions", "held", "peak reserved by torch"],
        memory,
    )


if __name__ == "__main__":
    main()
