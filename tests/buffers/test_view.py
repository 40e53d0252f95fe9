"""Views index as SB3's arrays do."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as hnp
from stable_baselines3.common.buffers import ReplayBuffer

from replaybank import CompressedReplayBuffer
from tests.play import Play, assert_same

SHAPE = (9, 3, 4, 12, 14)


@pytest.fixture(scope="module")
def pair():
    play = Play((1, 12, 14), n_envs=3, kind="photo")
    ours, theirs = play.build(CompressedReplayBuffer, 27), play.build(ReplayBuffer, 27)
    play.fill(13, ours, theirs)
    return ours.next_observations, theirs.next_observations


@settings(max_examples=300)
@given(hnp.basic_indices(SHAPE, allow_newaxis=True) | hnp.integer_array_indices(SHAPE))
def test_generated_indices(pair, key):
    assert_same(pair[0][key], pair[1][key])


MASK = np.arange(27).reshape(9, 3) % 4 == 0


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[1, 8, -1]],
        np.s_[[]],
        np.s_[[1, 2], [0, 2], :],
        np.s_[[[1], [2]], [0, 2]],
        np.s_[:, [2, 0]],
        np.s_[2:5, 1, -1],
        np.s_[[1, 2], :, [0, 3]],
        np.s_[MASK],
        np.s_[MASK, 1:],
        np.s_[MASK[:, 0], 1],
        np.s_[np.array([3, 4], np.uint8), np.int32(1)],
    ],
)
def test_mixed_indices(pair, key):
    assert_same(pair[0][key], pair[1][key])


@pytest.mark.parametrize("key", [9, -10, (0, 3), (0, 0, 4), [0.5], (0,) * 6, MASK[:5]])
def test_bad_indices(pair, key):
    with pytest.raises(IndexError):
        pair[0][key]


def test_stands_in_for_an_array(pair):
    view, array = pair
    assert (view.shape, view.dtype, len(view), view.ndim) == (
        array.shape,
        array.dtype,
        len(array),
        array.ndim,
    )
    assert_same(np.asarray(view), array)
    assert_same(np.array(list(view)), array)
    assert (view == array).all()
    with pytest.raises(TypeError, match="cannot be changed in place"):
        view[0] = 0


def test_decodes_only_what_is_asked_for():
    play = Play((1, 84, 84))
    buffer = play.build(CompressedReplayBuffer, 1_000_000)
    play.fill(50, buffer)
    buffer.observations[0]
    tracemalloc.start()
    assert buffer.observations[3, 0].any()
    assert buffer.observations[10:14].shape == (4, 1, 4, 84, 84)
    assert buffer.observations[3, 0, -1].shape == (84, 84)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
