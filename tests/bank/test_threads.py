"""Threads, forks and batches decoded in the background."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from replaybank import CompressedReplayBuffer
from replaybank.storage.outlet import Outlet
from tests.bank import twin
from tests.bank.twin import World
from tests.play import Play, assert_same, assert_same_samples, box


@contextmanager
def meanwhile(work):
    stop, errors = threading.Event(), []

    def repeat():
        try:
            while not stop.is_set():
                work()
        except BaseException as error:
            errors.append(error)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=repeat)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors


@pytest.mark.parametrize("shape", [(3,), (32, 32)])
def test_every_row_is_one_transition_while_another_thread_overwrites(shape):
    space, steps = box(shape, np.float32), iter(range(10**9))
    buffer = CompressedReplayBuffer(8, space, box((1,), np.float32), "cpu")

    def add():
        step = next(steps)
        buffer.add(np.full((1, *shape), step), np.full((1, *shape), step + 1), [step], [step], [0], [{}])

    add()
    with meanwhile(add):
        for _ in range(300):
            ours, banks = buffer.sample(16), buffer.bank.sample(16)
            for row in ((ours.observations, ours.next_observations - 1, ours.actions, ours.rewards),
                        (banks.obs, banks.next_obs - 1, banks.action, banks.reward)):  # fmt: skip
                assert not np.ptp(np.hstack([np.reshape(np.asarray(x), (16, -1)) for x in row]), axis=1).any()
    assert next(steps) > 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_samples_works():
    world = World(50, threads=2).play(60)
    batches = world.bank.batches(8)
    next(batches)
    with meanwhile(lambda: world.bank.sample(4000)):
        for _ in range(6):
            if not (child := os.fork()):
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    twin.assert_batch(world.bank, next(batches), world.twin)
                    twin.assert_batch(world.bank, world.play(3).bank.sample(4000), world.twin)
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("kind", ["sprites", "shaded", "photo", "noise"])
def test_no_result_depends_on_the_number_of_threads(kind):
    play = Play((1, 64, 64), kind=kind, n_envs=2, end=0.02)
    one, many = (play.build(CompressedReplayBuffer, 300, threads=threads) for threads in (1, 3))
    play.fill(200, one, many)
    many = pickle.loads(pickle.dumps(many))
    assert (one.threads, many.threads) == (1, 3)
    assert_same_samples(one, many, 500)
    assert_same(one.bank.sample_sequences(40, 20), many.bank.sample_sequences(40, 20))


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_batches_are_those_that_sample_would_give(prefetch):
    a, b = (World(50, 2, "next_step").play(40).bank for _ in range(2))
    for _, batch in zip(range(5), a.batches(8, prefetch=prefetch, n_steps=2), strict=False):
        assert_same(batch, b.sample(8, n_steps=2))
    a, b = (World(50, 2, "next_step").play(40).bank for _ in range(2))
    batches = a.batches(4, length=6, prefetch=prefetch, cross_episodes=True)
    for _ in range(5):
        assert_same(next(batches), b.sample_sequences(4, 6, cross_episodes=True))


def test_a_batch_in_waiting_is_whole_after_its_transitions_are_pushed_out():
    world = World(20, fields=["latent"]).play(20)
    old, batches = pickle.loads(pickle.dumps(world.twin)), world.bank.batches(8)
    next(batches)
    world.play(300)
    twin.assert_batch(world.bank, next(batches), old)


def test_an_error_in_the_background_reaches_the_caller(monkeypatch):
    batches = World(20).play(20).bank.batches(8)
    monkeypatch.setattr(Outlet, "finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_the_background_thread_ends_with_its_iterator():
    before, batches = set(threading.enumerate()), World(20).play(20).bank.batches(8)
    next(batches)
    [thread] = set(threading.enumerate()) - before
    del batches
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_python_exits_with_an_iterator_alive():
    code = "from tests.bank.twin import World; b = World(20, threads=2).play(20).bank.batches(5000); next(b)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=200, check=False)
    assert (result.returncode, result.stderr) == (0, b"")
