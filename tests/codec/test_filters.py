import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from replaybank import _core
from replaybank.codec.packed import PackedLog, filters_for
from replaybank.codec.reader import read_lane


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
