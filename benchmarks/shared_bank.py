"""What a shared bank costs: `python -m benchmarks.shared_bank`. Ray runs on loopback only.

The actors replay recorded frames, so that they can feed a shard at any rate.
"""

import argparse
import ctypes
import gc
import pickle
import time
from statistics import geometric_mean, mean, median
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks import streams
from benchmarks.measure import begin, table
from replaybank import Bank, Chunk
from replaybank.adapters.ray import SharedBank
from replaybank.adapters.ray.connection import CONNECTION, load_ray

CHUNK = 256
FEEDING = 1000  # transitions a second from each of a shard's two writers, as from Atari with a small network


class Replayer:
    def __init__(self, frames, writer):
        self.frames = frames[:, 0]
        self.writer = writer
        self.step = 0

    def play(self, steps, rate=np.inf):
        """Gives its CPU seconds."""
        start = time.perf_counter()
        cpu = time.process_time()
        length = len(self.frames) - 4
        for done in range(steps):
            at = self.step % length
            self.writer.add(
                self.frames[at : at + 4], 0, 0, self.frames[at + 1 : at + 5], at == length - 1, False
            )
            self.step += 1
            if done % 50 == 49:
                time.sleep(max(start + done / rate - time.perf_counter(), 0))
        return time.process_time() - cpu

    def flush(self):
        self.writer.flush()


def memory_of_a_writer(pickled, game, steps):
    """In a new process, which has imported nothing of replaybank's when it takes the first reading."""
    import ale_py
    import gymnasium as gym

    def resident():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss

    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    env = gym.wrappers.FrameStackObservation(env, 4)
    obs, _ = env.reset(seed=0)
    before = resident()
    most = before
    with pickle.loads(pickled) as writer:
        for step in range(steps):
            next_obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            writer.add(obs, 0, reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs
            if step % CHUNK == CHUNK - 2:
                most = max(most, psutil.Process().memory_info().rss)
    return (most - before) / 1e6


def replayers(shared, stream, count):
    actor = load_ray().remote(num_cpus=0)(Replayer)
    return [actor.remote(stream.frames, shared.writer()) for _ in range(count)]


def feed(actors, steps):
    """Gives the actors' CPU seconds."""
    ray = load_ray()
    cpu = sum(ray.get([actor.play.remote(steps) for actor in actors]))
    ray.get([actor.flush.remote() for actor in actors])
    return cpu


def chunks(arguments):
    """With no Ray: a chunk's bytes, and the parts of the learner's work."""
    rows = []
    for game in arguments.games:
        stream = streams.load(game, arguments.steps)
        bank = Bank(1_000_000, *stream.spaces, prioritized=True)
        recorder = bank.recorder(n_envs=1, autoreset="disabled")
        sent = []
        for obs, next_obs, action, reward, done, _ in stream.transitions():
            recorder.add(obs, action, reward, next_obs, done, np.zeros_like(done), priority=reward**2 + 1)
            if len(recorder) == CHUNK:
                sent.append(recorder.take().to_bytes())
        start = time.perf_counter()
        checked = [Chunk.from_bytes(data) for data in sent]
        middle = time.perf_counter()
        for chunk in checked:
            bank.add_chunk(chunk)
        microseconds = 1e6 * np.diff([start, middle, time.perf_counter()]) / len(bank)
        rows.append([game, sum(map(len, sent)) / len(bank), *microseconds])
    rows.append(["geometric mean", *map(geometric_mean, list(zip(*rows, strict=True))[1:])])
    table(["for a transition", "bytes on the network (target 400)", "from_bytes, µs", "add_chunk, µs"], rows)


def times_of(source, seconds):
    times = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        source.sample(32)
        times.append(time.perf_counter() - start)
    return times


def sampling(stream, arguments):
    """The local bank is timed while the writers rest. The mean includes the waits for the shard's thread."""
    ray = load_ray()
    rows = []
    for prioritized in (False, True):
        bank = Bank(2 * arguments.held, *stream.spaces, prioritized=prioritized, threads=1)
        with SharedBank(bank, n_shards=2) as shared, shared.shard(0) as shard, shared.shard(1):
            first, other, second = replayers(shared, stream, 3)
            feed([first, second], arguments.held // 2)
            feed([other], CHUNK)
            if prioritized:
                shard.update_priorities(shard.ids, np.random.default_rng(0).random(len(shard)))
            with TemporaryDirectory() as folder:
                shard.save(f"{folder}/shard")
                local = Bank.load(f"{folder}/shard")
            if prioritized:
                local.update_priorities(local.ids[:1], [0.5])
            ours = []
            theirs = []
            for _ in range(arguments.rounds):
                theirs += times_of(local, 0.5)
                playing = [actor.play.remote(FEEDING, FEEDING) for actor in (first, second)]
                ours += times_of(shard, 1)
                ray.get(playing)
        ratios = median(ours) / median(theirs), mean(ours) / mean(theirs)
        rows.append(["by priority" if prioritized else "uniform", 1e6 * median(theirs), *ratios])
    table(["sample(32)", "a local bank, µs", "a fed shard ÷ that, median (target 1.3)", "mean"], rows)


def ratio(stream, arguments):
    rows = []
    for name, rate, pause in (("the writers", np.inf, 0.001), ("the learner", 2 * FEEDING, 0)):
        bank = Bank(100_000, *stream.spaces, threads=1)
        with SharedBank(bank, samples_per_insert=8, min_size=1000) as shared, shared.shard(0) as shard:
            actors = replayers(shared, stream, 2)
            for actor in actors:
                actor.play.remote(10**9, rate)
            for _ in range(arguments.held * 8 // 32):
                shard.sample(32)
                time.sleep(pause)
            (counts,) = shared.counts()
            for actor in actors:
                load_ray().kill(actor)
        reached = counts["sampled"] / (counts["inserted"] - 1000)
        rows.append([name, f"{reached / 8:.3f}", counts["writers_waited"], counts["samplers_waited"]])
    table(
        ["the faster side", "ratio ÷ samples_per_insert (within 5%)", "writers waited, s", "learner, s"], rows
    )


def costs(stream, arguments):
    """Each process's CPU time, Ray's threads included, less what it uses while nothing is sent."""
    ray = load_ray()
    bank = Bank(8 * arguments.held, *stream.spaces, prioritized=True, threads=1)
    with SharedBank(bank) as shared, shared.shard(0) as shard:
        actors = replayers(shared, stream, 2)
        feed(actors, CHUNK)
        children = psutil.Process().children(recursive=True)
        inbox = max((each for each in children if "Inbox" in each.name()), key=psutil.Process.create_time)

        def readings():
            sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            return np.array([time.perf_counter(), time.process_time(), sum(inbox.cpu_times()[:2]), sent])

        start = readings()
        time.sleep(arguments.rounds / 2)
        idle = readings() - start
        steps = 4 * arguments.held
        start = readings()
        writing = feed(actors, steps // 2)
        busy = readings() - start
        _, learner, relay, network = (busy - idle * busy[0] / idle[0]) / steps
        held_bytes = shard.copy(capacity=len(shard)).nbytes / len(shard)
        fresh = ray.remote(num_cpus=0, runtime_env={"env_vars": {"NEW_PROCESS": "1"}})(memory_of_a_writer)
        megabytes = ray.get(fresh.remote(pickle.dumps(shared.writer()), arguments.game, arguments.steps))
    rows = [
        ["the learner's CPU to take a transition in, µs (target 1.5)", 1e6 * learner],
        ["the inbox's CPU for a transition, µs", 1e6 * relay],
        ["a writer's CPU for a transition, µs", 1e6 * writing / steps],
        ["the learner's CPU while nothing comes, % of a core", 100 * idle[1] / idle[0]],
        ["transitions a second in this run", steps / busy[0]],
        ["bytes on loopback for a transition: to the inbox, and from it to the learner", network],
        ["bytes in the shard for a transition, with its priority", held_bytes],
        ["an actor's memory beyond Ray's and its environment's, MB (target 20)", megabytes],
    ]
    table([arguments.game, "measured"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=streams.TEN_GAMES, help="for the bytes of a chunk")
    parser.add_argument("--game", default="MsPacman", help="for all else")
    parser.add_argument("--steps", type=int, default=10 * CHUNK, help="of each recording")
    parser.add_argument("--held", type=int, default=20_000, help="transitions in a shard")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    begin()
    chunks(arguments)
    stream = streams.load(arguments.game, arguments.steps)
    with CONNECTION.use(None):
        for part in (sampling, ratio, costs):
            part(stream, arguments)


if __name__ == "__main__":
    main()
