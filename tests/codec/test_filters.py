import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from replaybank.codec import filters
from replaybank.codec.packed import PackedLog
from replaybank.codec.reader import read_lane


@given(st.integers(1, 9), st.integers(1, 70), st.integers(0, 99))
def test_every_filter_is_undone(height, width, seed):
    frame = np.random.default_rng(seed).integers(0, 256, height * width, np.uint8)
    for code in filters.choices(height, width):
        back = np.empty_like(frame)
        filters.undo(code, np.frombuffer(filters.apply(code, frame, width).tobytes(), np.uint8), width, back)
        np.testing.assert_array_equal(back, frame)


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
    assert filters.apply(code, np.uint8([5, 7, 1, 2, 9, 9]), 2).tolist() == expected


@pytest.mark.parametrize("axis", [1, 2])
def test_a_shaded_picture_gets_a_filter_that_pays(axis):
    steps = np.random.default_rng(0).integers(0, 3, (5, 60, 64), np.uint8)
    frames, log = steps.cumsum(axis, np.uint8).reshape(5, -1), PackedLog(1, 60, 64)
    log.append(frames, np.zeros(5, np.int64), 5)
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
    log.append(frames, np.zeros(4, np.int64), 4)
    palette = filters.PLANE_PALETTE if planar else filters.PIXEL_PALETTE
    assert log.closed()[0].data[log.index[0, :2]].tolist() == [palette, palette]
    assert filters.apply(palette, frames[2], log.width) is None
    np.testing.assert_array_equal(read_lane(log, 0, 4), frames)
