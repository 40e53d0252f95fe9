"""The Rice kernels against a plain NumPy twin, written from the format's description."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybank.codec import rice
from replaybank.codec.reader import read_lane
from replaybank.codec.rice import RiceLog


def twin_picture(code, size, key=None, above=0):
    groups = -(-size // 32)
    cut = len(code) - (groups + 1) // 2
    modes = np.stack([code[cut:] & 15, code[cut:] >> 4], 1).ravel()[:groups].tolist()
    bits, at = np.unpackbits(code[:cut], bitorder="little"), 0
    unary = bits[sum(32 * max(mode % 8 - 1, 0) for mode in modes) :]
    highs = iter((np.diff(np.flatnonzero(unary), prepend=-1) - 1).tolist())
    picture = []
    for mode in modes:
        for _ in range(32):
            k, i, folded = mode % 8 - 1, len(picture), 0
            if k >= 0:
                folded = next(highs) << k | sum(int(bit) << n for n, bit in enumerate(bits[at : at + k]))
                at += k
            back = 1 if mode >= 8 else above
            guess = (picture[i - back] if i >= back else 0) if back else key[i]
            picture.append((guess + (-(folded + 1) // 2 if folded % 2 else folded // 2)) % 256)
    return picture


def twin_decode(log, lane, frame):
    state, size = log.state(), log.height * log.width
    record = state["data"][log.starts[lane] :][slice(*state["index"][lane, frame : frame + 2])]
    if not len(record):
        return np.zeros(size, np.uint8)
    number = int.from_bytes(record[:2], "little")
    key = state["keys"][slice(*state["key_ends"][number : number + 2])]
    row = log.width // 3 if key[0] == 2 else log.width
    picture = twin_picture(key[1:], size, above=next(n for n in range(row, 32 + row, row) if n >= 32))
    picture = np.uint8(twin_picture(record[2:], size, picture) if len(record) > 2 else picture)[:size]
    if not key[0]:
        return picture
    planes = picture.reshape(3, -1)
    planes[[0, 2]] += planes[1]
    return (planes if key[0] == 1 else planes.T).ravel()


def scene(height, width, rng, colours="grey", step=5):
    shape = {"grey": (height, width), "planes": (height // 3, width), "pixels": (height, width // 3)}[colours]
    grey = rng.integers(-step, step + 1, shape).cumsum(rng.integers(2)).astype(np.uint8)
    return (
        grey.ravel()
        if colours == "grey"
        else np.stack([grey + 9, grey, grey - 40], 2 * (colours == "pixels")).ravel()
    )


def written(frames, height, width, lanes=None):
    lanes = np.zeros(len(frames), np.int64) if lanes is None else lanes
    log = RiceLog(lanes.max() + 1, height, width)
    assert log.append(np.array(frames), lanes)
    return log


@settings(max_examples=25)
@given(
    st.sampled_from([(1, 512), (512, 1), (24, 27), (18, 33), (3, 201), (180, 3), (19, 31)]),
    st.integers(1, 2),
    st.integers(0, 999),
)
def test_kernels_agree_with_their_twin(shape, n_lanes, seed):
    rng, frames = np.random.default_rng(seed), []
    kinds = ["grey"] + [
        name for name, length in zip(("planes", "pixels"), shape, strict=True) if length % 3 == 0
    ]
    for _ in range(4):
        view = scene(*shape, rng, rng.choice(kinds), rng.choice([0, 1, 4, 20, 127]))
        touched = view + rng.integers(0, 256, len(view), np.uint8) * (rng.random(len(view)) < 0.02)
        frames += [view, touched, view * (rng.random() < 0.5)]
    frames, lanes = np.array(frames), np.arange(12) % n_lanes
    log = written(frames, *shape, lanes)
    loaded = RiceLog(n_lanes, *shape)
    loaded.restore(log.closed()[0].state())
    for lane in range(n_lanes):
        expected = frames[lanes == lane]
        np.testing.assert_array_equal([twin_decode(loaded, lane, f) for f in range(len(expected))], expected)
        np.testing.assert_array_equal(read_lane(log, lane, 99), expected)
        np.testing.assert_array_equal(read_lane(loaded, lane, 99), expected)


@pytest.mark.parametrize(("colours", "code"), [("grey", 0), ("planes", 1), ("pixels", 2)])
def test_finds_the_colours_and_pays_for_them_once(colours, code):
    frame = scene(60, 90, np.random.default_rng(0), colours)
    log = written([frame], 60, 90)
    assert log.keys[0] == code
    assert log.payload < (0.55 if colours == "grey" else 0.25) * len(frame)
    np.testing.assert_array_equal(twin_decode(log.closed()[0], 0, 0), frame)


@pytest.mark.parametrize("pattern", [[0, 128], [255], [0] * 31 + [128], [0, 0, 0, 128], range(256)])
def test_the_largest_residuals(pattern):
    frame = np.resize(np.uint8(pattern), 640)
    frames = [frame, frame + 128, ~frame]
    np.testing.assert_array_equal(read_lane(written(frames, 20, 32), 0, 3), frames)


def test_a_view_that_comes_back_is_cheap_in_any_lane():
    rng = np.random.default_rng(0)
    views = np.array([scene(40, 40, rng) for _ in range(300)])
    log = written(views, 40, 40, np.arange(300) % 2)
    first, again = log.payload, views[::-1].copy()
    again[:, 100:130] = 7
    assert log.append(again, np.arange(300) % 2)
    assert log.key_count == 300
    assert log.payload < 1.2 * first
    np.testing.assert_array_equal(read_lane(log, 1, 150), again[1::2])


def test_trimming_keeps_the_keys_of_live_frames_and_no_others():
    rng = np.random.default_rng(0)
    views = [scene(40, 40, rng) for _ in range(50)]
    frames = [*views, views[30], views[3] + (rng.random(1600) < 0.1), views[0] * 0]
    log = written(frames, 40, 40)
    for first, keys in [(49, 3), (52, 0)]:
        trimmed, loaded = log.closed(np.array([first]))[0], RiceLog(1, 40, 40)
        loaded.restore(trimmed.state())
        assert trimmed.key_count == keys
        np.testing.assert_array_equal(read_lane(loaded, 0, 9), frames[first:])


def test_more_keys_than_are_searched_and_then_more_than_have_numbers(monkeypatch):
    monkeypatch.setattr(rice, "_MAX_KEYS", 1100)
    frames = np.random.default_rng(0).integers(0, 256, (1101, 512), np.uint8)
    log, lanes = written(frames[:1100], 16, 32), np.zeros(1, np.int64)
    assert log.append(frames[1090:1091], lanes[:1])
    assert not log.append(frames[1100:1101], lanes[:1])
    np.testing.assert_array_equal(read_lane(log.closed()[0], 0, 2000), [*frames[:1100], frames[1090]])
