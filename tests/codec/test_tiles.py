"""The tile kernels against a plain NumPy twin, written from the format's description."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybank.codec.packed import PackedLog
from replaybank.codec.reader import new_reader, read_frames, read_lane
from replaybank.codec.rice import RiceLog
from replaybank.codec.tiles import TileLog


def corners(height, width):
    return [(min(y, height - 8), min(x, width - 8)) for y in range(0, height, 8) for x in range(0, width, 8)]


def twin_decode(log, lane, frame):
    state, places = log.state(), corners(log.height, log.width)
    index, step, bits = state["index"][lane].astype(int), state["change_size"], state["tile_bits"]
    picture = np.zeros((log.height, log.width), np.uint8)
    if index[frame + 1] >> 31:
        return picture
    key, grid = frame - (index[frame + 1] >> 23), state["base"].tolist()
    changes = state["data"][log.starts[lane] :][index[key] % 2**23 : index[frame + 1] % 2**23]
    for change in changes.reshape(-1, step):
        place, block = divmod(int.from_bytes(change, "little"), 2 ** state["block_bits"])
        grid[place] = block
    for (y, x), block in zip(places, grid, strict=True):
        ids = int.from_bytes(state["blocks"][block].tobytes(), "little")
        tiles = state["tiles"][[(ids >> n * bits) % 2**bits for n in range(4)]].reshape(2, 2, 4, 4)
        picture[y : y + 8, x : x + 8] = np.block([list(row) for row in tiles])
    return picture


def twin_tiles(frames):
    """The distinct tiles that an encoder must keep, and no more."""
    return {bytes(16)} | {
        frame[y + dy : y + dy + 4, x + dx : x + dx + 4].tobytes()
        for frame in frames
        for y, x in corners(*frame.shape)
        for dy in (0, 4)
        for dx in (0, 4)
    }


def film(height, width, count, seed):
    rng, frame, frames = np.random.default_rng(seed), np.zeros((height, width), np.uint8), []
    for _ in range(count):
        y, x, size = rng.integers(height), rng.integers(width), rng.choice([0, 1, 5, 40])
        frame[y : y + size, x : x + size] = rng.integers(4)
        frames.append(frame * (rng.random() > 0.2))
    return np.array(frames)


def written(cls, frames, lanes):
    log = cls(lanes.max() + 1, *frames.shape[1:])
    assert log.append(frames.reshape(len(frames), -1), lanes)
    return log


@settings(max_examples=40)
@given(st.integers(8, 40), st.integers(8, 40) | st.just(700), st.integers(1, 3), st.integers(0, 99))
def test_kernels_agree_with_their_twins(height, width, n_lanes, seed):
    frames, lanes = film(height, width, 45, seed), np.arange(45) % n_lanes
    log = written(TileLog, frames, lanes)
    closed, _ = log.closed()
    assert sorted(map(bytes, closed.state()["tiles"])) == sorted(twin_tiles(frames))
    for lane in range(n_lanes):
        expected = frames[lanes == lane]
        np.testing.assert_array_equal([twin_decode(closed, lane, f) for f in range(len(expected))], expected)
        np.testing.assert_array_equal(read_lane(log, lane, 99).reshape(expected.shape), expected)


@pytest.mark.parametrize("cls", [TileLog, RiceLog, PackedLog])
def test_every_pair_of_runs(cls):
    frames = film(21, 30, 24, seed=1)
    reader = new_reader([written(cls, frames, np.zeros(24, np.int64)).view])
    ends = [(a, b) for a in range(3, 25) for b in range(3, 25)]
    size = frames[:3].size
    sides = reader.read(
        (size,), frames.dtype, np.array([[[0, 0, end] for end in pair] for pair in ends]), None, 1
    )
    for item, pair in enumerate(ends):
        for side, end in enumerate(pair):
            assert sides[side][item].tobytes() == frames[end - 3 : end].tobytes()


@pytest.mark.parametrize("lead", [0, 300])
def test_long_stills_and_long_blanks_pass_the_key_frame_distance(lead):
    picture = film(16, 16, 9, seed=3).max(0) + 1
    frames = np.array([picture * 0] * lead + [picture] * 600 + [picture * 0] * 600 + [picture + 1])
    log = written(TileLog, frames, np.zeros(len(frames), np.int64))
    for end in range(1, len(frames) + 1):
        assert read_frames(log, np.array([0]), np.array([end - 1])).tobytes() == frames[end - 1].tobytes()


def test_trimming_frees_the_tiles_of_dead_frames():
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (600, 16, 16), np.uint8)
    log = written(TileLog, frames, np.zeros(600, np.int64))
    trimmed, lost = log.closed(np.array([590]))
    assert lost[0] <= 590
    assert trimmed.payload < log.payload / 10
    np.testing.assert_array_equal(read_lane(trimmed, 0, 10), frames[590:].reshape(10, -1))


@pytest.mark.parametrize(
    ("shape", "count", "widths"),
    [
        ((84, 84), 100, (3, 17, 16)),
        ((84, 84), 200, (3, 17, 20)),
        ((84, 84), 1200, (4, 20, 20)),
        ((8, 8), 9, (3, 20, 16)),
    ],
)
def test_ids_widen_as_the_dictionaries_grow(shape, count, widths):
    frames, lanes = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8), np.arange(count) % 2
    frames[-2:] = frames[:2]
    log, loaded = written(TileLog, frames, lanes), TileLog(2, *shape)
    assert log.widths == widths
    assert (
        log.payload < 1.02 * written(TileLog, frames[:-2], lanes[:-2]).payload + 1000
    )  # still finds old tiles
    loaded.restore(log.closed(np.array([2, 2]))[0].state())
    np.testing.assert_array_equal(read_lane(log, 1, count).reshape(-1, *shape), frames[1::2])
    for back in (1, 2):
        np.testing.assert_array_equal(
            twin_decode(loaded, (count - back) % 2, loaded.counts[(count - back) % 2] - 1), frames[-back]
        )


def test_a_dictionary_that_runs_out_of_ids_says_so_and_keeps_its_frames():
    frames = np.random.default_rng(0).integers(0, 256, (5, 1024, 2048), np.uint8).reshape(5, -1)
    log = TileLog(1, 1024, 2048)
    assert not log.append(frames, np.zeros(5, np.int64))
    np.testing.assert_array_equal(read_lane(log.closed()[0], 0, 9), frames[:3])
