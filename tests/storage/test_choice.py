"""Colour layouts, scaled floats, and how often codecs are tried."""

import pickle

import numpy as np
import pytest
import zstandard
from gymnasium import spaces

from replaybank import Bank, _core
from replaybank.codec import threads
from replaybank.storage import choice
from replaybank.storage.scaling import SCALES, find_scale
from tests.play import Play, ScaledPlay, assert_same, box
from tests.storage.test_frames import ATARI, CountedStore, fill, store_for

BYTES = np.arange(256, dtype=np.uint8)[None]
RECIPES = [
    lambda x: x / 255,
    lambda x: x * (1 / 255),
    lambda x: x,
    lambda x: x / 256,
    lambda x: x / 255 - 0.5,
    lambda x: x / 127.5 - 1,
    lambda x: x / 128 - 1,
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("number", range(len(SCALES)))
def test_each_scale_is_what_numpy_computes(number, dtype):
    floats = RECIPES[number](BYTES.astype(dtype))
    scale = _core.Scale(*SCALES[number], floats.itemsize)
    assert find_scale(floats.view(np.uint8), floats.itemsize) == SCALES[number]
    assert scale.narrow(floats).tobytes() == BYTES.tobytes()
    assert scale.widen(BYTES).tobytes() == floats.tobytes()


@pytest.mark.parametrize("value", [-0.0, np.nan, np.inf, -np.inf, 256 / 255, -1 / 255, 1e-45, 1 - 1e-7, 3e38])
@pytest.mark.parametrize("place", [0, 100, 255])
def test_one_value_off_the_scale_is_noticed(value, place):
    floats = BYTES / np.float32(255)
    floats[0, place] = value
    with pytest.raises(_core.Misfit):
        _core.Scale(*SCALES[0], 4).narrow(floats)


def test_the_same_colour_frames_take_the_same_room_in_every_layout():
    play, sizes = Play((3, 32, 48), depth=1, kind="scrolling"), []
    frames = np.array([play.draw() for _ in range(303)])
    for number, frame in enumerate(frames):
        frame[:, number % 29 :][:, :3, :20] = number % 256
    for scale in (lambda x: x, lambda x: x / np.float32(255)):
        for depth in (1, 3):
            stacks = scale(np.concatenate([frames[n : n + 301] for n in range(depth)], 1))
            for observations in (stacks, stacks.transpose(0, 2, 3, 1).copy()):
                store = CountedStore(300, 1, observations.shape[1:], observations.dtype)
                for step in range(300):
                    store.add(observations[step : step + 1], observations[step + 1 : step + 2])
                assert_same(store.pairs(np.arange(300)), (observations[:-1], observations[1:]))
                assert {segment.tracks[0].log.NAME for segment in store.segments} == {"matches"}
                sizes.append(sum(segment.tracks[0].log.payload for segment in store.segments))
    assert max(sizes) < 1.1 * min(sizes) < frames.nbytes / 5


@pytest.mark.parametrize("options", [{}, {"frame": (20, 28, 3), "axis": -1, "depth": 2}])
def test_floats_leave_their_scale_and_come_back_and_one_batch_holds_both(monkeypatch, options):
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 1)
    play, added = ScaledPlay(n_envs=2, **options), []
    store = store_for(play, 2000)
    turns = [(play.scale, 20), (np.sqrt, 20), (lambda x: x * np.float32(1 / 255), 600)]
    for play.scale, steps in turns:
        for _ in range(steps):
            added.append([side.astype(np.float32) for side in play.step()[:2]])
            store.add(*added[-1])
    scales = [segment.tracks[0].layout.scale for segment in store.segments]
    assert (scales[0], scales[-1]) == SCALES[:2]
    loaded = store_for(play, 2000)
    loaded.restore(pickle.loads(pickle.dumps(store.state(store.count))), 0, store.count)
    expected = tuple(map(np.concatenate, zip(*added, strict=True)))
    assert_same(tuple(store.fetch(2 * np.arange(store.count)[:, None] + [0, 1])(3)), expected)
    assert_same(loaded.pairs(np.arange(store.count)), expected)


def test_floats_that_keep_leaving_their_scale_make_few_segments():
    play = ScaledPlay(end=0)
    store, scale = store_for(play, 5000), play.scale
    for _ in range(40):
        for play.scale, steps in [(scale, 49), (lambda x: x + np.float32(0.25), 1)]:
            fill(store, play, steps)
    assert len(store.segments) < 16


@pytest.mark.parametrize(("kind", "most"), [("sprites", 0), ("shaded", 1), ("noise", 1)])
def test_other_codecs_are_seldom_tried_while_the_data_stays_alike(monkeypatch, kind, most):
    play, trials, frames = Play(ATARI, kind=kind, end=0), [], choice._newest_frames
    store = store_for(play, 5000)
    fill(store, play, 600)
    monkeypatch.setattr(choice, "_newest_frames", lambda *args: trials.append(args) or frames(*args))
    fill(store, play, 2000)
    assert len(trials) <= most


def test_a_codec_that_a_large_vector_fills_at_once_gives_way_to_another_that_compresses():
    # Each environment has a background of its own, so that one step has more tiles than there are ids.
    n_envs, steps = 4200, 12
    obs = np.random.default_rng(0).integers(0, 256, (n_envs, 1, 64, 64), np.uint8)
    store, added = CountedStore(100 * n_envs, n_envs, obs.shape[1:], obs.dtype), []
    for step in range(steps):
        next_obs = obs.copy()
        next_obs[:, 0, step, :8] = step
        store.add(obs, next_obs)
        added.append((obs[::100].copy(), next_obs[::100].copy()))
        obs = next_obs
    expected = tuple(map(np.concatenate, zip(*added, strict=True)))
    assert_same(store.pairs(np.arange(0, store.count, 100)), expected)
    assert sum(store.memory().values()) < steps * obs.nbytes / 2


@pytest.mark.parametrize("shape", [(3, 300, 400), (300, 400, 3), (17, 20_000)])
def test_large_frames_find_their_codec_from_strips(shape):
    rng, bank = np.random.default_rng(0), Bank(100, box(shape), spaces.Discrete(2))
    shaded = [
        (rng.integers(0, 3, shape) + 9 * n + np.indices(shape).sum(0) // 4).astype(np.uint8)
        for n in range(21)
    ]
    bank.add_episode(np.array(shaded), np.zeros(20), np.zeros(20), terminated=True)
    assert_same(bank.episodes[0].obs[:], np.array(shaded))
    assert len(pickle.dumps(bank)) < 0.6 * 21 * shaded[0].nbytes  # tiles would take more than all of it


def codecs_of(store):
    return [segment.tracks[0].log.NAME for segment in store.segments]


@pytest.mark.parametrize("dtype", [np.float32, np.uint16, np.int32])
def test_depth_and_objects_take_less_room_than_under_zstd(dtype):
    rng, (y, x) = np.random.default_rng(0), np.indices((96, 96))
    frames = np.empty((601, 1, 96, 96), dtype)
    for step, frame in enumerate(frames):  # a floor that scrolls, and a ball
        ball = np.hypot(x - rng.integers(96), y - 50) < 6
        floor = 2000 + 30 * y + 700 * np.sin((x + step) / 9) + np.hypot(x + step % 50, y)
        frame[0] = (
            np.where(ball, 1, (x + step) // 12 % 5 + y // 20)
            if dtype == np.int32
            else np.where(ball, 900, floor)
        )
    store = CountedStore(600, 1, (96, 96), dtype)
    for step in range(600):
        store.add(frames[step], frames[step + 1])
    assert_same(store.pairs(np.arange(600)), (frames[:-1, 0], frames[1:, 0]))
    payload = sum(segment.tracks[0].log.payload for segment in store.segments)
    assert payload < sum(len(zstandard.compress(frame.data, 3)) for frame in frames)
