"""What the store chooses, and what it gives back. The state machine checks that it is exact."""

import pickle

import numpy as np
import pytest

from replaybank.storage.base import NOWHERE, Geometry
from replaybank.storage.frames import FrameStore
from tests.play import Play, assert_same, noise

ATARI = (1, 84, 84)


class CountedStore(FrameStore):
    """A store that keeps its own position, as its owner otherwise does."""

    def __init__(self, rows, n_envs, shape, dtype):
        super().__init__(Geometry(rows * n_envs, n_envs, shape, np.dtype(dtype)))
        self.count, self.newest = 0, np.full(n_envs, -1)

    def add(self, *sides, envs=None):
        envs = np.arange(self.geometry.n_envs) if envs is None else envs
        follows = self.prepare(self.count, envs, sides, self.newest)
        self.commit(self.count, sides)
        self.newest[envs] = self.count + np.arange(len(envs))
        self.count += len(envs)
        return follows

    def pairs(self, numbers):
        return tuple(self.fetch(2 * np.asarray(numbers)[:, None] + [0, 1])(1))

    @property
    def nbytes(self):
        return self.memory().total()


def store_for(play, rows):
    return CountedStore(rows, play.n_envs, play.space.shape, play.space.dtype)


def fill(store, play, steps):
    added, n_envs = [play.step()[:2] for _ in range(steps)], play.n_envs
    for sides in added:
        store.add(*sides)
    for back, sides in enumerate(reversed(added[-store.geometry.capacity // n_envs :]), 1):
        assert_same(store.pairs(store.count - back * n_envs + np.arange(n_envs)), sides)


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
    assert {(s.tracks[0].layout.depth, s.tracks[0].layout.last_axis) for s in store.segments} == {
        (depth, axis == -1)
    }
    assert store.nbytes < 400 * np.prod(frame) * (0.25 if kind == "sprites" else 1.4)


def test_chooses_again_when_the_data_changes():
    play = Play(ATARI, end=0.01)
    store = store_for(play, 5000)
    codecs = {"sprites": "tiles", "speckled": "zstd", "shaded": "rice", "noise": "raw"}
    for play.kind in ["sprites", "speckled", "sprites", "shaded", "noise", "shaded", "sprites"]:
        fill(store, play, 800)
        assert codecs[play.kind] == store.segments[-1].tracks[0].log.NAME


def test_finds_a_stack_that_begins_late():
    store = store_for(Play(ATARI), 2000)
    fill(store, Play((4, 84, 84), depth=1), 300)
    fill(store, Play((4, 84, 21), axis=-1), 400)
    fill(store, Play(ATARI), 400)
    assert [(s.tracks[0].layout.depth, s.tracks[0].layout.last_axis) for s in store.segments] == [
        (1, False),
        (4, True),
        (4, False),
    ]


@pytest.mark.parametrize("kind", ["sprites", "shaded", "speckled", "noise"])
def test_memory_levels_off(kind):
    play = Play((1, 40, 40), kind=kind, n_envs=2, end=0.02)
    store, sizes = store_for(play, 300), []
    for _ in range(100):
        fill(store, play, 30)
        sizes.append(store.nbytes)
    assert max(sizes) < 1.5 * sizes[9]


@pytest.mark.parametrize(("rows", "n_envs"), [(150, 1), (60, 4), (600, 1)])
def test_noise_costs_at_most_two_percent_more_than_plain_arrays(rows, n_envs):
    rng, store = np.random.default_rng(0), CountedStore(rows, n_envs, (4, 84, 84), np.uint8)
    for _ in range(3 * rows):
        store.add(*noise(rng, (2, n_envs, 4, 84, 84), np.uint8))
        assert store.nbytes <= 1.02 * store.geometry.plain_bytes


def test_a_row_with_more_tiles_than_a_dictionary():
    play = Play((1, 1100, 1000), depth=1, kind="noise")
    fill(store_for(play, 3), play, 5)


def test_a_lane_with_more_frames_than_sixteen_bits():
    play = Play((1, 8, 8), depth=60, end=1, pad="repeat")
    store = store_for(play, 40_000)
    fill(store, play, 1200)
    assert store.segments[0].tracks[0].log.counts[0] > 65_000


def test_nowhere_reads_as_zeros_and_a_place_not_held_is_refused():
    play = Play()
    store = store_for(play, 10)
    fill(store, play, 3)
    assert not store.read(np.array([NOWHERE])).any()
    with pytest.raises(IndexError):
        store.read(np.array([6]))


@pytest.mark.parametrize("kind", ["sprites", "shaded", "speckled", "noise"])
def test_lanes_may_stay_empty_fall_behind_or_repeat_in_one_add(kind):
    plays, rng = [Play(kind=kind, seed=seed, end=0.02) for seed in range(4)], np.random.default_rng(0)
    store, added = CountedStore(100, 4, plays[0].space.shape, np.uint8), []
    for step in range(400):
        envs = rng.integers(1 if step < 20 or step > 300 else 3, size=rng.integers(1, 6))
        sides = [np.concatenate(side) for side in zip(*[plays[env].step()[:2] for env in envs], strict=True)]
        store.add(*sides, envs=envs)
        added += zip(*sides, strict=True)
        if step % 37 == 0:
            oldest, saved = max(store.count - 400, 0), pickle.loads(pickle.dumps(store.state(store.count)))
            loaded = CountedStore(100, 4, plays[0].space.shape, np.uint8)
            loaded.restore(saved, oldest, store.count)
            for each in (store, loaded):
                expected = tuple(map(np.stack, zip(*added[oldest:], strict=True)))
                assert_same(each.pairs(np.arange(oldest, store.count)), expected)


def test_a_read_that_has_begun_outlasts_the_adds_that_push_its_frames_out():
    play = Play()
    store, first = store_for(play, 10), play.step()[:2]
    store.add(*first)
    pending = store.fetch(np.array([[0, 1]]))
    fill(store, play, 300)
    assert_same(tuple(pending(1)), first)
