"""The match kernels against a plain twin, written from the format's description."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybank.codec.log import Pixels
from replaybank.codec.matches import MatchLog
from replaybank.codec.reader import read_lane

RGB = Pixels(3)


def twin_pictures(state, height, width):
    """Every picture of a saved log as a list of pixels, and the kinds of token met."""
    pixel, data, kinds = state["pixel"], state["data"].tobytes(), set()
    row, count = width if state["planar"] else width // pixel, height * width // pixel
    pictures, begin = [[bytes(pixel)] * count], 0
    for parent, key, end in state["links"][1:].tolist():
        record, begin, picture, at = data[begin:end], end, [], 0
        if len(record) == count * pixel:
            picture = [record[i : i + pixel] for i in range(0, len(record), pixel)]
        recent, turn = [(picture, -row)] * 4, 0
        while len(picture) < count:
            token, record = int.from_bytes(record[-2:], "little"), record[:-2]
            kind, length = token >> 4 & 15, token >> 8
            kinds.add(kind)
            for _ in range(token & 15):
                picture.append(record[at : at + pixel])
                at += pixel
            if kind < 4:
                source, shift = recent[kind]
            else:
                source, size = (pictures[parent], pictures[key], picture, picture)[kind % 4], kind // 4 - 1
                half = 256**size // 2
                shift = (-half, -half, -half - row, -(256**size))[kind % 4]
                shift, at = shift + int.from_bytes(record[at : at + size], "little"), at + size
                if size:
                    recent[turn % 4], turn = (source, shift), turn + 1
            for _ in range(length if length < 240 else 240 * (length - 239)):
                picture.append(source[len(picture) + shift])
        pictures.append(picture)
    return pictures, kinds


def twin_frames(state, height, width, lane):
    pictures = twin_pictures(state, height, width)[0]
    numbers = state["index"][lane, 1 : state["counts"][lane] + 1]
    frames = [np.frombuffer(b"".join(pictures[number]), np.uint8) for number in numbers]
    return [frame.reshape(-1, 3).T.ravel() if state["planar"] else frame for frame in frames]


def film(count, rows, columns, pixel, seed=0):
    """A camera wanders over noise, flat areas and short patterns: (frame, row, column, byte)."""
    rng = np.random.default_rng(seed)
    world = rng.integers(0, 256, (rows + 40, columns + 40, pixel), np.uint8)
    for period in rng.integers(1, 9, 12):
        patch = world[rng.integers(rows + 30) :, rng.integers(columns + 30) :][:20, :40]
        patch[:] = patch[0, np.arange(patch.shape[1]) % period]
    frames, world[2::9] = [], np.roll(world[1::9], 2, 1)[: len(world[2::9])]
    world[5::9] = world[: len(world[5::9])]
    for y, x in np.clip(20 + rng.choice([-2, 0, 0, 2], (count, 2)).cumsum(0), 0, 40):
        frames.append(world[y : y + rows, x : x + columns] * (rng.random() > 0.05))
        frames[-1][rng.integers(rows), rng.integers(columns) :][:20] *= 3
    return np.array(frames)


def written(frames, pixels=RGB, lanes=1):
    count, rows, columns, size = frames.shape
    flat = np.ascontiguousarray(frames.transpose(0, 3, 1, 2) if pixels.planar else frames).reshape(count, -1)
    shape = (3 * rows, columns) if pixels.planar else (rows, columns * size)
    log = MatchLog(lanes, *shape, pixels=pixels)
    assert log.append(flat, np.arange(count) % lanes)
    return log, flat


def reloaded(log):
    loaded = MatchLog(len(log.counts), log.height, log.width)
    loaded.restore(log.state())
    return loaded


@settings(max_examples=30)
@given(
    st.sampled_from([(1, 64), (64, 1), (8, 8), (21, 33), (3, 300)]),
    st.sampled_from([Pixels(1), Pixels(2), RGB, Pixels(3, True), Pixels(4), Pixels(12)]),
    st.integers(1, 3),
    st.integers(0, 999),
)
def test_kernels_agree_with_their_twin(shape, pixels, lanes, seed):
    log, frames = written(film(24, *shape, pixels.size, seed), pixels, lanes)
    loaded = reloaded(log.closed()[0])
    for lane in range(lanes):
        expected = frames[lane::lanes]
        np.testing.assert_array_equal(twin_frames(loaded.state(), log.height, log.width, lane), expected)
        np.testing.assert_array_equal(read_lane(log, lane, 99), expected)
        np.testing.assert_array_equal(read_lane(loaded, lane, 99), expected)


def test_a_scrolling_scene_is_small_uses_every_kind_of_copy_and_is_the_same_in_planes():
    frames = film(120, 40, 160, 3)
    frames[:2] = np.random.default_rng(0).integers(0, 256, frames[:2].shape)
    frames[2] = np.concatenate([frames[0, :25], frames[1, 25:30], np.roll(frames[1, 30:], 2, 1)])
    (log, flat), planar = written(frames), written(frames, Pixels(3, True))[0]
    assert log.payload == planar.payload < flat.size / 8
    kinds = twin_pictures(log.closed()[0].state(), 40, 480)[1]
    assert kinds == set(range(16)) - {14}  # the encoder has no use for a far copy from above


def test_copies_longer_than_a_token_and_further_than_an_operand():
    rng = np.random.default_rng(0)
    frames = np.full((3, 300, 300, 1), 7, np.uint8)
    frames[0, :2] = frames[0, -2:] = frames[1, 200:202] = rng.integers(0, 256, (2, 300, 1))
    log, flat = written(frames, Pixels(1))
    assert log.payload < 3000
    np.testing.assert_array_equal(twin_frames(log.closed()[0].state(), 300, 300, 0), flat)
    np.testing.assert_array_equal(read_lane(reloaded(log.closed()[0]), 0, 3), flat)


def test_a_frame_seen_before_takes_no_record_in_any_lane():
    frames = film(30, 20, 20, 3)
    assert written(frames.repeat(2, 0), lanes=2)[0].payload == written(frames)[0].payload


def test_each_of_many_lanes_finds_its_own_earlier_frames():
    lanes = 512  # as many pictures as are searched
    frames = np.random.default_rng(0).integers(0, 256, (1, lanes, 16, 16, 3), np.uint8).repeat(4, 0)
    for step in range(4):
        frames[step, :, step, :4] = 0
    log, flat = written(frames.reshape(-1, 16, 16, 3), lanes=lanes)
    assert log.payload < 0.3 * flat.size
    np.testing.assert_array_equal(read_lane(log, 5, 4), flat[5::lanes])


def test_no_chain_is_longer_than_a_reader_can_follow():
    frames = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8).repeat(200, 0)
    for step in range(200):
        frames[step:, step % 64, step // 64 * 16 :][:, :16] += 1
    log, flat = written(frames)
    np.testing.assert_array_equal(read_lane(reloaded(log.closed()[0]), 0, 200), flat)
    assert log.raw_chunks.nbytes > 2 * log.frame_size


def test_trimming_keeps_what_live_frames_copy_from_and_nothing_else():
    log, frames = written(np.concatenate([film(50, 20, 20, 3, seed) for seed in range(4)]))
    trimmed, lost = log.closed(np.array([195]))
    assert lost.tolist() == [195]
    assert trimmed.payload < log.payload / 3
    np.testing.assert_array_equal(read_lane(reloaded(trimmed), 0, 9), frames[195:])


def saved(records, links):
    """A log of 8×8 bytes. Its one frame is the last picture."""
    ends = np.cumsum([len(record) for record in records])
    return {
        "counts": np.array([1]),
        "index": np.uint32([[0, len(records)]]),
        "data": np.frombuffer(b"".join(records) + bytes(64), np.uint8),
        "links": np.uint32([[0, 0, 0]] + [[*pair, end] for pair, end in zip(links, ends, strict=True)]),
        "pixel": 1,
        "planar": False,
    }


RAW, ALL_OF_PARENT = bytes(range(64)), b"\x40\x40"


def test_a_record_written_by_hand():
    log = MatchLog(1, 8, 8)
    log.restore(saved([RAW, b"\x09\x7f" + b"\x80\x3b\x71\x04"], [(0, 0), (1, 0)]))
    assert read_lane(log, 0, 1)[0].tolist() == [9] * 5 + list(range(4, 63))


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (saved([ALL_OF_PARENT], [(0, 0)]), "does not hold one picture"),
        (saved([RAW, b"\x50\x40"], [(0, 0), (1, 0)]), "does not hold one picture"),  # no key
        (saved([RAW, b"\x40\x41"], [(0, 0), (1, 0)]), "does not hold one picture"),  # too long
        (saved([RAW, b"\x40\x3f"], [(0, 0), (1, 0)]), "does not hold one picture"),  # too short
        (saved([RAW, b"\x81\x80\x40"], [(0, 0), (1, 0)]), "does not hold one picture"),  # past the parent
        (saved([b"\x70\x40"], [(0, 0)]), "does not hold one picture"),  # before the first pixel
        (saved([b"\x01\x88\xa1\x3f"], [(0, 0)]), "does not hold one picture"),  # not yet written
        (saved([b"\x7f\x31"], [(0, 0)]), "does not hold one picture"),  # literals that are missing
        (saved([RAW] + [ALL_OF_PARENT] * 65, [(n, 0) for n in range(66)]), "does not hold one picture"),
        (saved([RAW, ALL_OF_PARENT], [(0, 0), (2, 0)]), "does not come before it"),
        (saved([RAW, ALL_OF_PARENT, ALL_OF_PARENT], [(0, 0), (1, 0), (1, 2)]), "key is not a raw picture"),
        (saved([RAW], [(0, 0)]) | {"index": np.uint32([[0, 2]])}, "picture that does not exist"),
        (saved([RAW], [(0, 0)]) | {"data": np.zeros(64, np.uint8)}, "do not match the frame data"),
        (saved([RAW], [(0, 0)]) | {"links": np.zeros((0, 3), np.uint32)}, "do not match the frame data"),
        (saved([RAW], [(0, 0)]) | {"pixel": 3}, "does not divide into its pixels"),
    ],
)
def test_records_that_would_read_out_of_bounds_are_refused(state, cause):
    with pytest.raises(ValueError, match=cause):
        MatchLog(1, 8, 8).restore(state)


def test_damaged_records_are_refused_or_read_as_the_twin_reads_them():
    good, rng, read = written(film(8, 12, 12, 3))[0].closed()[0].state(), np.random.default_rng(0), 0
    for _ in range(400):
        state, log = good | {"data": good["data"].copy()}, MatchLog(1, 12, 36)
        state["data"][rng.choice(good["links"][1:, 2]) - rng.integers(1, 40)] ^= 1 << rng.integers(8)
        try:
            log.restore(state)
        except ValueError:
            continue
        np.testing.assert_array_equal(read_lane(log, 0, 8), twin_frames(state, 12, 36, 0))
        read += 1
    assert 50 < read < 350
