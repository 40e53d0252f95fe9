"""Batches on a GPU, and steps from one: `python -m benchmarks.gpu`.

A time runs from the call to finished tensors. Before each `sample`, a buffer is given four new transitions,
as in DQN, so our time includes sending them. With no GPU, `--host-only` times all the host's work but the
launch.
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median
from time import perf_counter
from typing import Any
from unittest import mock

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import CnnPolicy

from benchmarks import streams
from benchmarks.measure import alternate, begin, table
from benchmarks.writers import new_bank, steps_of, wide_steps
from replaybank import CompressedReplayBuffer
from replaybank.device import decoding, opening
from replaybank.device.torch_backend import find_device

ADDS = 4
Task = tuple[Callable[[], object], Callable[[], object]]  # what comes before each timed call, and that call


def load(name: str, args: argparse.Namespace) -> tuple[streams.Stream, int]:
    """A recording, and the depth of its stacks."""
    if name in streams.SCENES:
        return streams.load(name, streams.SCENE_STEPS), 1
    return streams.load(name, args.steps), streams.STACK


def endless(make: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    while True:
        yield from make()


def wait_for(device: th.device) -> None:
    if device.type != "cpu":
        getattr(th, device.type).synchronize(*[device] * (device.type == "cuda"))


def microseconds(tasks: list[Task], args: argparse.Namespace) -> list[float]:
    """The median for each task. They take turns, and the first round only warms up."""
    times = np.empty((1 + args.rounds, len(tasks), args.calls))
    for turn, task, call in np.ndindex(times.shape):
        tasks[task][0]()
        wait_for(args.device)
        start = perf_counter()
        tasks[task][1]()
        wait_for(args.device)
        times[turn, task, call] = 1e6 * (perf_counter() - start)
    return np.median(times[1:], axis=(0, 2)).tolist()


def filled(buffer: Any, make: Callable[[], Iterator[Any]], steps: int) -> Callable[[], None]:
    """Fill it, and give what adds a few more steps."""
    feed = endless(make)

    def add(count: int = ADDS) -> None:
        for step in islice(feed, count):
            buffer.add(*step)

    add(steps)
    return add


def sampling(name: str, args: argparse.Namespace) -> tuple[list[list[Any]], list[Any] | None]:
    (stream, stack), device = load(name, args), args.device
    arguments = args.steps, *stream.stacked_spaces(stack), device
    buffers = [
        ReplayBuffer(*arguments),
        CompressedReplayBuffer(*arguments),
        CompressedReplayBuffer(*arguments, storage_device=device),
    ]
    adds = [filled(each, lambda: stream.transitions(stack=stack), args.steps) for each in buffers]
    rows = []
    for size in args.batches:
        tasks: list[Task] = [
            (add, lambda x=each, n=size: x.sample(n)) for add, each in zip(adds, buffers, strict=True)
        ]
        theirs, default, ours = microseconds(tasks, args)
        held = buffers[2].memory_report()["device copy"] / buffers[1].nbytes
        rows.append([name, size, theirs, default, ours, default / theirs, theirs / ours, held])
    if name in streams.SCENES:
        return rows, None
    policy = CnnPolicy(*stream.spaces, lambda _: 1e-4).to(device)

    def learn(batch: Any) -> None:
        with th.no_grad():
            wanted = batch.rewards + 0.99 * (1 - batch.dones) * policy.q_net_target(
                batch.next_observations
            ).amax(1, True)
        policy.optimizer.zero_grad()
        th.nn.functional.smooth_l1_loss(
            policy.q_net(batch.observations).gather(1, batch.actions), wanted
        ).backward()
        policy.optimizer.step()

    size = args.batches[-1]
    at_hand = buffers[0].sample(size)
    tasks = [(add, lambda x=each: learn(x.sample(size))) for add, each in zip(adds, buffers, strict=True)]
    *times, least = microseconds([*tasks, (lambda: None, lambda: learn(at_hand))], args)
    return rows, [name, size, least, *(each / least for each in times)]


def sequences(name: str, args: argparse.Namespace) -> list[Any]:
    stream, stack = load(name, args)
    bank = new_bank(stream.stacked_spaces(stack), args.steps)
    add, view = filled(bank, lambda: steps_of(stream, 1, stack), args.steps), bank.on(args.device)
    shape = 16, min(64, args.steps // 2)

    def copied() -> None:
        th.as_tensor(bank.sample_sequences(*shape, cross_episodes=True).obs, device=args.device)

    return [
        name,
        *microseconds(
            [(add, copied), (add, lambda: view.sample_sequences(*shape, cross_episodes=True))], args
        ),
    ]


def adding(name: str, args: argparse.Namespace) -> list[Any]:
    tasks, banks = list[Task](), []
    for on_device in (False, True):
        shapes, steps = wide_steps(name, args.envs)
        banks.append(bank := new_bank(shapes, 1_000_000, args.envs))
        target, step = bank.on(args.device) if on_device else bank, list[Any]()

        def send(steps: Iterator[Any] = steps, step: list[Any] = step) -> None:
            step[:] = (th.as_tensor(each, device=args.device) for each in next(steps))

        tasks.append((send, lambda target=target, step=step: target.add(*step)))
    return [name, *microseconds(tasks, args), *(bank.nbytes / len(bank) for bank in banks)]


def host_work(name: str, args: argparse.Namespace) -> list[Any]:
    """A device whose kernels do nothing, and whose memory is the host's."""
    stream, stack = load(name, args)
    bank, small = (
        new_bank(stream.stacked_spaces(stack), args.steps),
        new_bank((spaces.Box(0, 1, (4,)), spaces.Discrete(2)), args.steps),
    )
    add, zeros = filled(bank, lambda: steps_of(stream, 1, stack), args.steps), np.zeros((args.steps, 1))
    small.extend(obs := np.zeros((args.steps, 1, 4)), zeros, zeros, obs, zeros, zeros)

    class Idle:
        shared_bytes = 1 << 20

        def launch(self, *arguments: Any) -> None:
            pass

    with (
        mock.patch.object(opening, "kernels_for", lambda card: Idle()),
        mock.patch.object(
            decoding.DecodingOutlet, "_check", lambda self, wanted, table, sides: table.unchecked.clear()
        ),
    ):
        view = bank.on("cpu")
        times = alternate({"small": lambda: small.sample(256), "ours": lambda: view.sample(256)})
        after_adds = []
        for _ in range(200):
            add()
            start = perf_counter()
            view.sample(256)
            after_adds.append(1e6 * (perf_counter() - start))
    return [
        name,
        times["small"],
        times["ours"],
        times["ours"] / times["small"],
        median(after_adds) / times["small"],
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--host-only", action="store_true")
    parser.add_argument("--games", nargs="+", default=["Pong", "MsPacman", "Enduro"])
    parser.add_argument("--scenes", nargs="+", default=streams.SCENES)
    parser.add_argument(
        "--steps", type=int, default=30_000, help="of a game's play, and the size of the buffers"
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=15, help="in each round")
    args = parser.parse_args(argv)
    names = [*args.games, *args.scenes]
    try:
        args.device = find_device("cpu" if args.host_only else args.device)
    except ValueError:
        raise SystemExit(
            f"This benchmark needs a GPU, and torch finds no {args.device!r}. Try --host-only."
        ) from None
    begin()
    columns = ["Bank.sample of 4 floats, µs", "the host's work, µs", "÷ that", "after four adds, ÷ that"]
    table(["sample(256)", *columns], [host_work(name, args) for name in names])
    if args.host_only:
        return
    print(
        th.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device,
        "torch",
        th.__version__,
        "\n",
    )
    results = [sampling(name, args) for name in names]
    ours = ["SB3", "ours, default", "ours, storage_device"]
    ratios = ["default ÷ SB3", "SB3 ÷ storage_device", "bytes on the device ÷ on the host"]
    table(["sample, µs", "batch", *ours, *ratios], [row for rows, _ in results for row in rows])
    steps = [row for _, row in results if row]
    table(
        ["a gradient step of DQN", "batch", "with the batch at hand, µs", *(f"{x} ÷ that" for x in ours)],
        steps,
    )
    table(
        ["16 sequences of 64 steps, µs", "decoded on the host", "Bank.on"],
        [sequences(name, args) for name in names],
    )
    columns = ["Bank.add, µs", "View.add, µs", "Bank.add, bytes a step", "View.add, bytes a step"]
    table(
        [f"{args.envs:,} environments on the device", *columns], [adding(name, args) for name in args.scenes]
    )


if __name__ == "__main__":
    main()
