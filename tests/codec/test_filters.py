import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from replaybank import Bank, _core
from replaybank.codec.packed import PackedLog, filters_for
from replaybank.codec.reader import read_lane
from tests.pictures import slopes


@given(st.integers(3, 12), st.integers(100, 450), st.integers(0, 99))
def test_every_filter_is_undone(height, width, seed):
    frame = np.random.default_rng(seed).choice(np.uint8([0, 77, 255]), height * width, p=[0.9, 0.05, 0.05])
    for code in filters_for(height, width):
        record = bytes([code]) + zstandard.compress(_core.apply_filter(code, frame, width).data)
        log = PackedLog(1, height, width)
        log._write(0, np.frombuffer(record, np.uint8))
        assert len(record) < len(frame) and read_lane(log, 0, 1).tobytes() == frame.tobytes()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (1, [5, 2, 250, 1, 7, 0]),
        (2, [5, 7, 252, 251, 8, 7]),
        (4, [5, 1, 9, 7, 2, 9]),
        (5, [5, 250, 7, 2, 1, 0]),
        (8, [5, 1, 9, 7, 2, 9, *[0] * 762, 0, 1]),
        (16, [5, 7, 1, 2, 9, 9, *[0] * 762, 0, 1]),
        (34, [0b111, 255, 255, 255, 0x0A, 0x07, 0x10, 0x0E, 0x0A, 0x0E]),
    ],
)
def test_the_codes_keep_their_meaning(code, expected):
    assert _core.apply_filter(code, np.uint8([5, 7, 1, 2, 9, 9]), 2).tolist() == expected


@pytest.mark.parametrize("axis", [1, 2])
def test_a_shaded_picture_gets_a_filter_that_pays(axis):
    steps = np.random.default_rng(0).integers(0, 3, (5, 60, 64), np.uint8)
    frames, log = steps.cumsum(axis, np.uint8).reshape(5, -1), PackedLog(1, 60, 64)
    log.append(frames, np.zeros(5, np.int64))
    assert log.payload < 0.7 * sum(len(zstandard.compress(frame.data)) for frame in frames)
    np.testing.assert_array_equal(read_lane(log, 0, 5), frames)


def in_colours(count, planar, seed=0):
    """A 60×60 frame that uses exactly so many colours."""
    rng = np.random.default_rng(seed)
    colours = rng.choice(1 << 24, count, replace=False).astype("<u4")[:, None].view(np.uint8)[:, :3]
    pixels = colours[rng.permutation(np.arange(3600) % count)]
    return (pixels.T if planar else pixels).ravel()


@pytest.mark.parametrize("planar", [True, False])
def test_a_palette_holds_256_colours_and_gives_way_at_257(planar):
    frames = np.array([in_colours(count, planar) for count in (40, 256, 257, 40)])
    log = PackedLog(1, 180, 60) if planar else PackedLog(1, 60, 180)
    log.append(frames, np.zeros(4, np.int64))
    palette = _core.PLANE_PALETTE if planar else _core.PIXEL_PALETTE
    assert log.closed()[0].data[log.index[0, :2]].tolist() == [palette, palette]
    assert _core.apply_filter(palette, frames[2], log.width) is None
    np.testing.assert_array_equal(read_lane(log, 0, 4), frames)


def edges_of(values):
    """The filter in plain NumPy."""
    steps = np.diff(values, prepend=values.dtype.type(0)).view(f"i{values.itemsize}")
    numbers = (steps << 1 ^ steps >> (8 * values.itemsize - 1)).view(values.dtype)[steps != 0]
    large = numbers[numbers >= 255, None].view(np.uint8)
    parts = np.packbits(steps != 0, bitorder="little"), np.minimum(numbers, 255).astype(np.uint8), large.T
    return b"".join(part.tobytes() for part in parts)


def log_of(code, filtered, size, **options):
    log = PackedLog(1, 1, size)
    record = bytes([code]) + zstandard.ZstdCompressor(**options).compress(filtered)
    log._write(0, np.frombuffer(record, np.uint8))
    return log


@given(st.sampled_from([2, 4, 8]), st.integers(0, 999), st.booleans())
def test_edges_are_those_of_plain_numpy(pixel, seed, checksum):
    rng = np.random.default_rng(seed)
    top = 1 << (8 * pixel - 1)
    steps = np.array(
        [1, 127, 128, 129, top, 2 * top - 1, 2 * top - 127, 2 * top - 128, top // 3], f"u{pixel}"
    )
    values = rng.choice(steps, 40).cumsum(dtype=steps.dtype).repeat(rng.choice([1, 2, 9, 70, 900], 40))
    frame = values.view(np.uint8)
    filtered = _core.apply_filter(_core.EDGES + pixel, frame, len(frame)).tobytes()
    assert filtered == edges_of(values)
    log = log_of(_core.EDGES + pixel, filtered, len(frame), write_checksum=checksum)
    assert read_lane(log, 0, 1).tobytes() == frame.tobytes()


@pytest.mark.parametrize("count", [200, 2000, 600_000, 20_000_000])
def test_edges_are_read_under_each_form_of_zstds_header(count):
    values = (np.arange(count) // 50).astype(np.uint16)
    assert read_lane(log_of(34, edges_of(values), 2 * count), 0, 1).tobytes() == values.tobytes()


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-1], lambda x: x + b"1", lambda x: x[:9], lambda x: b"\xff" * 99]
)
def test_edges_that_do_not_add_up_are_refused(damage):
    log = log_of(34, damage(edges_of(np.uint16([5, 900, 7]).repeat(100))), 600)
    for check in (log.closed()[0].check_fully, lambda: read_lane(log, 0, 1)):
        with pytest.raises(ValueError, match="damaged"):
            check()


@pytest.mark.parametrize("dtype", [np.int16, np.uint32, np.int64])
def test_a_bank_keeps_depth_in_fewer_bytes_than_zstd_alone(dtype):
    frames = slopes(1201, (64, 64), dtype)
    bank = Bank.from_episodes(
        [{"obs": frames, "action": [0] * 1200, "reward": [0] * 1200, "terminated": True}]
    )
    assert bank.nbytes < 0.8 * sum(len(zstandard.compress(frame.data)) for frame in frames)
    np.testing.assert_array_equal(bank.episodes[0].obs[:], frames)
