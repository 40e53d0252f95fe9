"""Steps that name their writer and their number, and the actors and learners of a shared bank's tests."""

import os
import sys
import time

import numpy as np
import ray
from gymnasium import spaces

from replaybank import Bank

NODE = {"num_cpus": 1, "object_store_memory": 80 << 20}
PATIENCE = 120  # seconds, for a loaded machine
EPISODE = 10
STRIDE = 10_000  # between the codes of two writers


def picture(code):
    return ((np.arange(576).reshape(24, 24) // 7 + np.asarray(code)[..., None, None]) % 251).astype(np.uint8)


def new_bank(capacity=2000, **options):
    return Bank(capacity, spaces.Box(0, 255, (24, 24), np.uint8), spaces.Discrete(5), seed=0, **options)


def codes(writer_index, *steps):
    return [STRIDE * writer_index + step for step in range(*steps)]


def play(writer, steps, **options):
    """A step's reward is its code."""
    for code in steps:
        ends = code % EPISODE == EPISODE - 1
        writer.add(picture(code), code % 5, code, picture(code + 1), ends, False, **options)


def held(shard):
    """The codes, oldest first, once each step is found to be as it was played."""
    batch = shard.get(shard.ids)
    found = batch.reward.astype(int)
    assert (batch.obs == picture(found)).all() and (batch.next_obs == picture(found + 1)).all()
    assert (batch.action == found % 5).all()
    return found.tolist()


def truncated(shard):
    batch = shard.get(shard.ids)
    return batch.reward[batch.truncated].astype(int).tolist()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@ray.remote(num_cpus=0)
class Host:
    """A process that keeps a writer or a shard."""

    def keep(self, kept):
        self.kept = kept
        return os.getpid()

    def apply(self, function, *args, **options):
        return function(self.kept, *args, **options)

    def frameworks(self):
        return {"torch", "stable_baselines3"} & set(sys.modules)


class Remote:
    def __init__(self, kept, **options):
        self.host = Host.options(**options).remote()
        self.pid = ray.get(self.host.keep.remote(kept), timeout=PATIENCE)

    def start(self, function, *args, **options):
        return self.host.apply.remote(function, *args, **options)

    def __call__(self, function, *args, **options):
        return ray.get(self.start(function, *args, **options), timeout=PATIENCE)
