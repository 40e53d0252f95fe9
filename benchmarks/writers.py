"""Chunks, copies, large vectors and flushes: `python -m benchmarks.writers [PART ...]`."""

import argparse
import pickle
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks import streams
from benchmarks.measure import begin, table
from replaybank import Bank

STEPS = 30_000


def timed(call: Callable[..., Any], *arguments: Any) -> float:
    start = perf_counter()
    call(*arguments)
    return perf_counter() - start


def steps_of(
    stream: streams.Stream, n_envs: int = 1, stack: int = streams.STACK
) -> Iterator[tuple[Any, ...]]:
    for obs, next_obs, action, reward, done, _ in stream.transitions(n_envs, stack):
        yield obs, action, reward, next_obs, done, np.zeros_like(done)


def new_bank(shapes: Any, capacity: int = STEPS, n_envs: int = 1, **options: Any) -> Bank:
    return Bank(capacity, *shapes, n_envs=n_envs, autoreset="disabled", **options)


def chunks() -> None:
    """Three actors, each with a third of the play, send in turn. The peer adds all the steps itself."""
    rows = []
    for game in streams.TEN_GAMES:
        stream = streams.load(game, STEPS)
        added = new_bank(stream.spaces)
        adding, row = sum(timed(added.add, *step) for step in steps_of(stream)), [game]
        for size in (1000, 256):
            bank, steps, sent = new_bank(stream.spaces), steps_of(stream), []
            for _ in range(3):
                recorder, own = bank.recorder(n_envs=1, autoreset="disabled"), []
                for number, step in enumerate(islice(steps, STEPS // 3), 1):
                    recorder.add(*step)
                    if number % size == 0 or number == STEPS // 3:
                        own.append(pickle.dumps(recorder.take()))
                sent.append(own)
            taking = checking = 0.0
            for data in (data for turn in zip(*sent, strict=True) for data in turn):
                start = perf_counter()
                chunk = pickle.loads(data)
                checking += perf_counter() - start
                taking += timed(bank.add_chunk, chunk)
            row += [1e6 * checking / STEPS, 1e6 * taking / STEPS, adding / taking, bank.nbytes / added.nbytes]
        rows.append(row)
    columns = ["unpickle, µs a step", "add_chunk, µs a step", "add ÷ that", "bytes ÷ add's"]
    rows.append(["geometric mean", *map(geometric_mean, list(zip(*rows, strict=True))[1:])])
    table(["game", *(f"{size}: {name}" for size in ("1,000 steps", "256") for name in columns)], rows)


def many_steps() -> None:
    """`extend` beside `add_episode`, each given whole episodes. `extend` gets `obs` and `next_obs` apart."""
    rows = []
    for game in (streams.TEN_GAMES[0], *streams.TEN_GAMES):
        stream = streams.load(game, STEPS)
        extended = Bank(STEPS, *stream.spaces)
        whole = Bank(STEPS, *stream.spaces)
        seconds = np.zeros(2)
        episode = []
        for step in islice(steps_of(stream), STEPS // 2):
            episode.append(step)
            if step[4][0]:
                arrays = [np.concatenate(column) for column in zip(*episode, strict=True)]
                seconds[0] += timed(extended.extend, *arrays)
                obs = np.concatenate([*(each[0] for each in episode), step[3]])
                seconds[1] += timed(partial(whole.add_episode, terminated=True), obs, *arrays[1:3])
                episode = []
        rows.append([game, *(1e6 * seconds / len(whole)), seconds[0] / seconds[1]])
    del rows[0]  # which paid for the imports of a first call
    rows.append(["geometric mean", *map(geometric_mean, list(zip(*rows, strict=True))[1:])])
    table(["µs a step", "extend", "add_episode", "ratio"], rows)


def copies() -> None:
    """A million transitions of one recording, played over and over."""
    stream, rows = streams.load("MsPacman", STEPS), []
    for n_envs in (1, 8):
        bank = new_bank(stream.spaces, 1_000_000, n_envs)
        while len(bank) < bank.capacity:
            for step in steps_of(stream, n_envs):
                bank.add(*step)
        calls = bank.copy, lambda bank=bank: Bank.concatenate([bank]), lambda bank=bank: bank.select(len)
        rows.append([n_envs, *(1e6 * median(timed(call) for _ in range(3)) / len(bank) for call in calls)])
    table(["µs a transition, with environments", "copy", "concatenate", "select"], rows)


def wide_steps(name: str, n_envs: int) -> tuple[Any, Iterator[tuple[Any, ...]]]:
    """Environments that each begin elsewhere in a recording."""
    stream = streams.load(name, streams.SCENE_STEPS if name in streams.SCENES else STEPS)
    stack, rng = 1 if name in streams.SCENES else streams.STACK, np.random.default_rng(0)
    shapes, starts = stream.stacked_spaces(stack), rng.integers(len(stream.dones), size=(n_envs, 1))
    zeros, action = np.zeros(n_envs, bool), stream.actions[:1].repeat(n_envs, 0)

    def steps() -> Iterator[tuple[Any, ...]]:
        obs = None
        for t in range(1 << 30):
            next_obs = stream.frames[(starts + t + np.arange(stack)) % len(stream.frames)].reshape(
                n_envs, *shapes[0].shape
            )
            if obs is not None:
                yield obs, action, zeros, next_obs, zeros, zeros
            obs = next_obs

    return shapes, steps()


def vectors() -> None:
    rows = []
    for name in ("MsPacman", "walker-walk", "Coinrun"):
        shapes, steps = wide_steps(name, 1024)
        banks = [new_bank(shapes, 1_000_000, 1024, threads=threads) for threads in (1, 2)]
        times = np.array([[timed(bank.add, *step) for bank in banks] for step in islice(steps, 40)])[8:]
        waits, bank, stop = [], banks[0], threading.Event()

        def sample(bank: Bank = bank, waits: list[float] = waits, stop: threading.Event = stop) -> None:
            while not stop.is_set():
                waits.append(timed(bank.sample, 32))
                sleep(0.002)

        sizes = banks[1].nbytes / bank.nbytes
        ready, thread = list(islice(steps, 20)), threading.Thread(target=sample)
        thread.start()
        adds = [timed(bank.add, *step) for step in ready]
        stop.set()
        thread.join()
        one, two = times.sum(axis=0)
        rows.append([name, 1e3 * one / len(times), one / two, sizes, np.percentile(waits, 90) / median(adds)])
    columns = [
        "add on one thread, ms",
        "÷ on two",
        "bytes on two ÷ on one",
        "sample(32) beside it, 90th percentile ÷ add",
    ]
    table(["1,024 environments", *columns], rows)


def changing_frames() -> Iterator[np.ndarray]:
    """480×640 colour frames: a flat game, a rendered scene and noise in turn."""
    import cv2

    rng = np.random.default_rng(0)
    for name in islice(cycle(["MsPacman-colour", "walker-walk", None]), 5):
        for t in range(300):
            if name is None:
                yield rng.integers(0, 256, (480, 640, 3), np.uint8)
                continue
            if t == 0:
                frames = streams.load(name, streams.SCENE_STEPS).frames
            how = cv2.INTER_NEAREST if name.endswith("colour") else cv2.INTER_CUBIC
            yield cv2.resize(frames[t].transpose(1, 2, 0), (640, 480), interpolation=how)


def pauses() -> None:
    """The first add, which has every environment's whole first observation to store, is left out."""
    rows = []
    for name in ("MsPacman", "walker-walk"):
        shapes, steps = wide_steps(name, 4096)
        bank = new_bank(shapes, 1_000_000, 4096)
        times = [timed(bank.add, *step) for step in islice(steps, 50)][1:]
        rows.append([f"4,096 environments of {name}", 1e3 * median(times), max(times) / median(times)])
    bank = Bank(100_000, spaces.Box(0, 255, (480, 640, 3), np.uint8), spaces.Discrete(2))
    frames = changing_frames()
    obs, times = next(frames), []
    for next_obs in frames:
        times.append(timed(bank.add, obs, 0, 0, next_obs, False, False))
        obs = next_obs
    rows.append(["480×640 frames that change character", 1e3 * median(times), max(times[1:]) / median(times)])
    table(["add", "median, ms", "slowest ÷ median"], rows)


def flushes() -> None:
    """Observations of 60 floats, with priorities."""
    rows, rng, zeros = [], np.random.default_rng(0), np.zeros(100)
    for size in (100_000, 1_000_000):
        shapes = spaces.Box(0, 1, (60,)), spaces.Discrete(2)
        with (
            TemporaryDirectory() as folder,
            new_bank(shapes, size, 100, prioritized=True, directory=folder) as bank,
        ):
            obs = rng.random((100, 60), np.float32)

            def play(steps: int, bank: Bank = bank) -> float:
                nonlocal obs
                for _ in range(steps):
                    last, obs = obs, rng.random((100, 60), np.float32)
                    bank.add(last, zeros, zeros, obs, zeros, zeros)
                    bank.update_priorities(bank.sample(32).id, rng.random(32))
                return timed(bank.flush)

            play(size // 100)
            rows.append(
                [size, *(1e3 * float(np.mean([play(steps) for _ in range(40)])) for steps in (0, 10))]
            )
    table(["mean flush, ms, with transitions", "nothing new", "1,000 new, and 320 priorities"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (chunks, many_steps, copies, vectors, pauses, flushes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {list(parts)}")
    names = parser.parse_args().parts or parts
    begin()
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
