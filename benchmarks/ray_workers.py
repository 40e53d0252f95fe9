"""What Ray workers cost and give: `python -m benchmarks.ray_workers`.

Three tables: the bytes that a transition takes on the wire, the speed of workers beside collection in one
process, and the rates that decide how many workers one learner can serve. Ray runs on loopback only.
"""

import argparse
import os
import pickle
import time
from functools import partial
from statistics import geometric_mean, median

import lz4.frame
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from tqdm import tqdm

from benchmarks.streams import TEN_GAMES
from replaybank import CompressedReplayBuffer, make_env, warm_up
from replaybank.adapters.ray import Workers
from replaybank.adapters.ray.connection import load_ray
from replaybank.adapters.ray.policies import Weights
from replaybank.adapters.ray.wire import Parcel, ParcelWriter
from replaybank.adapters.ray.workers import CHUNK_LENGTH, SYNC_INTERVAL
from replaybank.collection import Collector, open_sink
from replaybank.collection.loop import store_coded

BATCH, TRAIN_FREQ = 32, 4  # DQN's usual settings for Atari


def env_fn(game, backend):
    return partial(make_env, f"{game}NoFrameskip-v4", 1, backend=backend)


def table(*rows):
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else cell for cell in row), "|")
    print(flush=True)


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def record(game, arguments):
    """Random play as a worker sends it, and the bytes for each transition: ours, with LZ4, and raw."""
    env = env_fn(game, arguments.backend)()
    collector, runs, lz4_bytes, raw_bytes = Collector(env, None), [], 0, 0
    collector.reset(0)
    for _ in range(arguments.runs):
        writer = ParcelWriter(collector)
        for _ in range(CHUNK_LENGTH):
            writer.write(step := collector.step())
            sides = step.obs.tobytes(), step.next_obs.tobytes()
            columns = step.actions.nbytes + step.rewards.nbytes + step.dones.nbytes
            raw_bytes += columns + sum(map(len, sides))
            lz4_bytes += columns + sum(len(lz4.frame.compress(side)) for side in sides)
        writer.end_run()
        runs.append(Parcel(writer.parts, []))
    env.close()
    ours = sum(len(pickle.dumps(run)) for run in runs)
    return runs, [size / (arguments.runs * CHUNK_LENGTH) for size in (ours, lz4_bytes, raw_bytes)]


def wire(arguments):
    recorded = {game: record(game, arguments) for game in tqdm(arguments.games, disable=None, leave=False)}
    rows = [(game, *sizes) for game, (_, sizes) in recorded.items()]
    columns = list(zip(*rows, strict=True))[1:]
    print(f"Bytes on the wire for a transition, in chunks of {CHUNK_LENGTH}. The target is at most 1,000.\n")
    table(
        ("game", "replaybank", "LZ4 on each observation", "raw arrays"),
        *rows,
        ("geometric mean", *map(geometric_mean, columns)),
        ("largest", *map(max, columns)),
    )


def speeds(routes, env, model, arguments):
    """Transitions a second from the environment into a compressed buffer, by each route."""
    rates = {}
    for player, name in ((None, "random"), (model, "DQN")):
        timings = {route: [] for route in routes}
        for repeat in tqdm(range(arguments.repeats + 1), desc=name, disable=None, leave=False):
            steps = arguments.steps if repeat else 2 * CHUNK_LENGTH  # the first round loads the kernels
            for route, collect in routes.items():
                buffer = CompressedReplayBuffer(steps, env.observation_space, env.action_space, "cpu")
                timings[route].append(steps / seconds(collect, buffer, steps, player, seed=repeat))
        rates[name] = [median(each[1:]) for each in timings.values()]
    print(f"Transitions a second on {arguments.game}, with {os.cpu_count()} cores.\n")
    table(
        ("actions", *routes, "1 worker / local (target 0.85)", "2 workers / 1 (target 1.6)"),
        *(
            (name, local, one, two, f"{one / local:.2f}", f"{two / one:.2f}")
            for name, (local, one, two) in rates.items()
        ),
    )
    return rates["DQN"][1]


def learner(workers, model, worker_rate, arguments):
    """The learner alone, with chunks waiting in Ray's object store."""
    ray, (runs, (run_bytes, *_)) = load_ray(), record(arguments.game, arguments)
    waiting, sink = [ray.put(run) for run in runs], open_sink(model.replay_buffer, workers)

    def take_in():
        for reference in waiting:
            store_coded(ray.get(reference).parts, [sink])

    def typical(function):
        function()
        return median(seconds(function) for _ in range(max(arguments.repeats, 3)))

    model.set_logger(Logger(None, []))
    intake = typical(take_in) / (len(runs) * CHUNK_LENGTH)
    update = typical(partial(model.train, arguments.updates, BATCH)) / arguments.updates
    publish = typical(lambda: ray.put(Weights.of(model)))
    weight_bytes = sum(array.nbytes for array in Weights.of(model).arrays.values())
    training = intake + update / TRAIN_FREQ + publish / SYNC_INTERVAL
    print(f"One learner on {arguments.game}: DQN on {model.device}, with one thread.\n")
    table(
        ("measured", "value"),
        ("transitions a second from one worker that acts with DQN", worker_rate),
        ("transitions a second that the learner fetches, checks and stores", 1 / intake),
        (f"milliseconds for a gradient step on {BATCH} transitions", f"{1000 * update:.1f}"),
        ("milliseconds to publish the weights", f"{1000 * publish:.1f}"),
        ("bytes of weights", float(weight_bytes)),
        ("bytes of a transition", run_bytes),
    )
    table(
        ("calculated", "transitions a second", "workers that it serves"),
        ("a learner that only stores", 1 / intake, f"{1 / intake / worker_rate:.1f}"),
        (
            f"with a gradient step every {TRAIN_FREQ} transitions, and weights every {SYNC_INTERVAL:,}",
            1 / training,
            f"{1 / training / worker_rate:.1f}",
        ),
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--games", nargs="+", default=TEN_GAMES, help="for the bytes")
    add("--runs", type=int, default=10, help="of each game, for the bytes and the learner")
    add("--game", default="MsPacman", help="for the speeds")
    add("--backend", default="sb3")
    add("--steps", type=int, default=16 * CHUNK_LENGTH, help="in each timing of collection")
    add("--updates", type=int, default=20, help="in each timing of gradient steps")
    add("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    torch.set_num_threads(1)  # as in a worker
    wire(arguments)

    build = env_fn(arguments.game, arguments.backend)
    env = build()
    model = DQN("CnnPolicy", env, buffer_size=100_000, replay_buffer_class=CompressedReplayBuffer, seed=0)
    # Workers act on the CPU, so their peer does too.
    player = DQN("CnnPolicy", env, buffer_size=1, seed=0, device="cpu")

    def local(buffer, steps, player, seed):
        warm_up(buffer, 1, env, player, warmup_steps=steps, seed=seed)

    with Workers(build, 1) as one, Workers(build, 2) as two:
        routes = {"local": local, "1 worker": one.collect, "2 workers": two.collect}
        learner(one, model, speeds(routes, env, player, arguments), arguments)


if __name__ == "__main__":
    main()
