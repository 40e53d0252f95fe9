"""Programs written for sb3-extra-buffers."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from replaybank import CompressedReplayBuffer, find_buffer_dtypes
from tests.play import Play, assert_same, assert_same_samples

METHODS = (
    "none rle rle-old rle-jit gzip gzip1 igzip igzip0 zstd zstd3 zstd-3 lz4-frame lz4-frame/5 lz4-block/1"
)


@pytest.mark.parametrize("method", METHODS.split())
def test_every_codec_name_is_lossless(method):
    play = Play(dtype=np.float32)
    dtypes = find_buffer_dtypes(obs_shape=play.space.shape, elem_dtype=np.uint8, compression_method=method)
    assert dtypes == {"elem_type": np.uint8, "runs_type": np.uint16}
    ours = CompressedReplayBuffer(
        9, play.space, play.action_space, "cpu", 1, False, True, dtypes, False, method, {}, {}
    )
    theirs = play.build(ReplayBuffer, 9)
    play.fill(12, ours, theirs)
    assert_same_samples(ours, theirs)
    assert_same(ours.reconstruct_obs(2, 0), theirs.observations[2, 0])
    assert_same(ours.reconstruct_nextobs(2, 0), theirs.next_observations[2, 0])


def test_none_and_zstd_are_honoured():
    play = Play((1, 64, 64))
    options = [("none", None), ("zstd-50", None), ("zstd9", None), ("zstd", {"compresslevel": 9})]
    plain, fast, small, by_kwargs = buffers = [
        play.build(CompressedReplayBuffer, 300, compression_method=method, compression_kwargs=kwargs)
        for method, kwargs in options
    ]
    play.fill(300, *buffers)
    assert plain.nbytes == pytest.approx(plain.plain_nbytes, rel=0.01)
    assert plain.nbytes > fast.nbytes > small.nbytes == by_kwargs.nbytes
    assert "tile dictionary" not in small.memory_report()


@pytest.mark.parametrize(
    ("options", "divisor"), [({"output_dtype": "float"}, 1), ({"normalize_images": True}, 255)]
)
def test_float_output(options, divisor):
    play = Play()
    buffer, (obs, next_obs, *rest) = play.build(CompressedReplayBuffer, 1, **options), play.step()
    buffer.add(obs, next_obs, *rest)
    batch = buffer.sample(1)
    assert_same(batch.observations, th.tensor(obs).float() / divisor)
    assert_same(batch.next_observations, th.tensor(next_obs).float() / divisor)
