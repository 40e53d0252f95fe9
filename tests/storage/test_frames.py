"""What the store chooses, and what it gives back. The state machine checks that it is exact."""

import threading

import numpy as np
import pytest

from replaybank.storage import choice
from replaybank.storage.base import NEXT, Ring
from replaybank.storage.frames import FrameStore
from tests.play import Play, assert_same, noise

ATARI = (1, 84, 84)


def store_for(play, rows):
    return FrameStore(Ring(rows, play.n_envs, play.space.shape, play.dtype))


def fill(store, play, steps):
    added = [play.step()[:2] for _ in range(steps)]
    for sides in added:
        store.add(*sides)
    for back, sides in enumerate(reversed(added[-store.ring.rows :]), 1):
        slots = np.full(play.n_envs, (store.count - back) % store.ring.rows)
        assert_same(tuple(store.read_pair(slots, slots, np.arange(play.n_envs))), sides)


@pytest.mark.parametrize(
    ("frame", "axis", "depth", "pad"),
    [
        ((1, 40, 44), 0, 4, "zeros"),
        ((1, 40, 44), 0, 4, "repeat"),
        ((3, 40, 44), 0, 4, "zeros"),
        ((1, 40, 44, 3), 0, 3, "repeat"),
        ((40, 44, 1), -1, 4, "zeros"),
        ((40, 44, 3), -1, 2, "zeros"),
        ((1, 40, 44), -1, 5, "zeros"),
        ((3, 40, 44), 0, 1, "zeros"),
    ],
)
@pytest.mark.parametrize("kind", ["sprites", "noise"])
def test_finds_the_stack(frame, axis, depth, pad, kind):
    play = Play(frame, depth=depth, axis=axis, pad=pad, kind=kind, end=0.02)
    store = store_for(play, 400)
    fill(store, play, 400)
    assert {(s.layout.depth, s.layout.last_axis) for s in store.segments} == {(depth, axis == -1)}
    assert store.nbytes < 400 * np.prod(frame) * (0.25 if kind == "sprites" else 1.4)


def test_chooses_again_when_the_data_changes():
    play = Play(ATARI, end=0.01)
    store = store_for(play, 5000)
    codecs = {"sprites": "tiles", "photo": "zstd", "shaded": "rice", "noise": "zstd"}
    for play.kind in ["sprites", "photo", "sprites", "shaded", "noise", "shaded", "sprites", "noise"]:
        fill(store, play, 800)
        assert codecs[play.kind] == store.segments[-1].log.NAME


def test_finds_a_stack_that_begins_late():
    store = store_for(Play(ATARI), 2000)
    fill(store, Play((4, 84, 84), depth=1), 300)
    fill(store, Play((4, 84, 21), axis=-1), 400)
    fill(store, Play(ATARI), 400)
    assert [(s.layout.depth, s.layout.last_axis) for s in store.segments] == [
        (1, False),
        (4, True),
        (4, False),
    ]


@pytest.mark.parametrize("kind", ["sprites", "shaded", "photo", "noise"])
def test_memory_levels_off(kind):
    play = Play((1, 40, 40), kind=kind, n_envs=2, end=0.02)
    store, sizes = store_for(play, 300), []
    for _ in range(100):
        fill(store, play, 30)
        sizes.append(store.nbytes)
    assert max(sizes) < 1.5 * sizes[9]


@pytest.mark.parametrize(("rows", "n_envs"), [(150, 1), (60, 4), (600, 1)])
def test_noise_costs_at_most_two_percent_more_than_plain_arrays(rows, n_envs):
    rng, store = np.random.default_rng(0), FrameStore(Ring(rows, n_envs, (4, 84, 84), np.dtype(np.uint8)))
    for _ in range(3 * rows):
        store.add(*noise(rng, (2, n_envs, 4, 84, 84), np.uint8))
        assert store.nbytes <= 1.02 * store.ring.plain_bytes


def test_a_row_with_more_tiles_than_a_dictionary():
    play = Play((1, 1100, 1000), depth=1, kind="noise")
    fill(store_for(play, 3), play, 5)


def test_a_lane_with_more_frames_than_sixteen_bits():
    play = Play((1, 8, 8), depth=60, end=1, pad="repeat")
    store = store_for(play, 40_000)
    fill(store, play, 1200)
    assert store.segments[0].log.counts[0] > 65_000


def test_slots_never_written_hold_zeros_and_slots_outside_are_refused():
    play = Play()
    store, env = store_for(play, 10), np.zeros(1, np.int64)
    fill(store, play, 3)
    assert not store.read(np.array([7]), env, NEXT).any()
    for slots, envs in [([10], [0]), ([-11], [0]), ([0], [1]), ([0], [-1]), ([0, 1], [0])]:
        with pytest.raises(IndexError):
            store.read(np.array(slots), np.array(envs))


def test_one_thread_reads_while_another_overwrites():
    store = FrameStore(Ring(20, 1, (64, 64), np.dtype(np.uint8)))

    def write(steps):
        for step in steps:
            frame = np.full((1, 64, 64), step % 250, np.uint8)
            store.add(frame, frame + 1)

    write(range(20))
    writer = threading.Thread(target=write, args=(range(20, 1500),))
    writer.start()
    while writer.is_alive():
        obs, next_obs = store.read_pair(np.arange(20), np.arange(20), np.zeros(20, np.int64))
        assert (obs == obs[:, :1, :1]).all()
        assert (next_obs == obs + 1).all()
    assert store.count == 1500


@pytest.mark.parametrize("stretches", [1, 2])
def test_other_codecs_are_tried_only_when_tiles_are_dear_twice_in_a_row(monkeypatch, stretches):
    """A trial may compile kernels, which would stall an Atari run for seconds."""
    trials, trial = [], choice._trial
    monkeypatch.setattr(choice, "_trial", lambda *args: trials.append(args) or trial(*args))
    play = Play(ATARI, end=0)
    store = store_for(play, 5000)
    for play.kind, steps in [("sprites", 600)] + [("noise", 35), ("sprites", 221)] * stretches:
        fill(store, play, steps)
    assert bool(trials) == (stretches == 2)
