import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from replaybank.codec import filters
from replaybank.codec.packed import PackedLog
from replaybank.codec.reader import read_lane


@given(st.integers(1, 9), st.integers(1, 70), st.integers(0, 99))
def test_the_kernel_undoes_what_numpy_did(height, width, seed):
    frame = np.random.default_rng(seed).integers(0, 256, height * width, np.uint8)
    for code in filters.choices(height):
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
