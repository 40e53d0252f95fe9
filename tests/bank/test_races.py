"""Threads that share a bank or a recorder. The core runs without the GIL, so ThreadSanitizer runs these."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank
from replaybank.codec.threads import BYTES_PER_THREAD
from tests.pictures import KINDS, film

SHAPE = 3, 48, 48
SPACE = spaces.Box(0, 255, SHAPE, np.uint8)
STEPS = 60
SPLIT_BATCH = BYTES_PER_THREAD // np.prod(SHAPE) + 1  # With two sides each, they fill two threads.


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def repeated(times, call):
    return lambda: [call() for _ in range(times)]


def play(target, frames, steps=range(STEPS)):
    """A step's reward is the number of its frame."""
    for step in steps:
        target.add(frames[step], 0, step, frames[step + 1], step % 30 == 29, False)


def check(batch, frames):
    steps = batch.reward.astype(int)
    assert np.array_equal(batch.obs, frames[steps])
    assert np.array_equal(batch.next_obs, frames[steps + 1])


@pytest.mark.parametrize("kind", KINDS)
def test_two_writers_and_four_readers_of_a_bank(kind):
    frames = film(kind, STEPS + 1, SHAPE)
    bank = Bank(64, SPACE, spaces.Discrete(2), prioritized=True, threads=3)
    play(bank, frames, range(8))

    def prioritize():
        batch = bank.sample(8)
        check(batch, frames)
        bank.update_priorities(batch.id, batch.reward + 1)

    together(
        *[lambda: play(bank, frames)] * 2,
        *[repeated(3, lambda: check(bank.sample(SPLIT_BATCH), frames))] * 2,
        repeated(5, lambda: check(pickle.loads(pickle.dumps(bank)).sample(8), frames)),
        repeated(20, prioritize),
    )
    assert bank.ids[-1] + 1 == 8 + 2 * STEPS


@pytest.mark.parametrize("kind", KINDS)
def test_the_newest_frame_is_read_while_the_next_is_written(kind):
    frames = film(kind, STEPS + 1, SHAPE)
    bank = Bank(None, SPACE, spaces.Discrete(2), threads=1)
    play(bank, frames, range(8))
    batches = bank.batches(8)
    together(
        lambda: play(bank, frames),
        repeated(STEPS, lambda: check(bank.get(bank.ids[-2:].repeat(4)), frames)),
        repeated(20, lambda: check(next(batches), frames)),
    )


@pytest.mark.parametrize("kind", ["sprites", "scrolling"])
def test_two_writers_and_a_taker_of_a_recorder(kind):
    frames = film(kind, STEPS + 1, SHAPE)
    bank = Bank(None, SPACE, spaces.Discrete(2))
    recorder = bank.recorder()
    together(*[lambda: play(recorder, frames)] * 2, repeated(20, lambda: bank.add_chunk(recorder.take())))
    bank.add_chunk(recorder.take())
    assert len(bank) == 2 * STEPS
    check(bank.get(bank.ids), frames)


def test_frames_that_are_encoded_on_several_threads():
    frames = film("sprites", 5, (1024, BYTES_PER_THREAD // 1024))
    space = spaces.Box(0, 255, frames.shape[1:], np.uint8)
    bank = Bank(8, space, spaces.Discrete(2), n_envs=2, autoreset="disabled", threads=2)

    def add(firsts):
        for first in firsts:
            steps = np.array([first, first + 1])
            bank.add(frames[steps], [0, 0], steps, frames[steps + 1], [False] * 2, [False] * 2)

    add([0])
    together(lambda: add([1, 2]), repeated(2, lambda: check(bank.sample(2), frames)))
    check(bank.get(bank.ids), frames)
