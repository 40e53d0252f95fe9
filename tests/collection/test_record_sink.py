import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from replaybank import eval_model, warm_up
from replaybank.records import DummyRecordBuffer, FramelessRecordBuffer, RecordBuffer
from tests.scripted import Constant, Counter, Picture, vector


def captions(record, channel=-1):
    """The name, episode and step that each recorded frame shows."""
    return np.asarray(record.frames)[: len(record), channel, 0, :3].tolist()


def test_each_game_is_recorded_in_one_piece():
    record = RecordBuffer((6, 8), 1, 100)
    eval_model(2, vector(Picture(3, 1, reward=2.0), Picture(4, 2)), Constant(2), buffer=record)
    assert captions(record) == [[1, 0, t] for t in range(3)] + [[2, 0, t] for t in range(4)] + [[1, 1, 0]]
    assert np.ravel(record.rewards[:8]).tolist() == [2, 2, 2, 1, 1, 1, 1, 2]
    assert np.ravel(record.actions[:8]).tolist() == [2] * 8


def test_a_game_too_long_to_stage_is_recorded_in_runs(monkeypatch):
    monkeypatch.setattr("replaybank.collection.sink.STAGING_BYTES", 4 * 2 * 6 * 8)
    record = RecordBuffer((6, 8), 1, 100)
    warm_up(record, 1, vector(Picture(None, 1), Picture(None, 2)), None, warmup_steps=12)
    assert [name for name, _, _ in captions(record)] == [1] * 4 + [2] * 4 + [1, 1, 2, 2]


def in_a_dict(game):
    space = spaces.Dict({"clock": spaces.Discrete(2), "screen": game.observation_space})
    return TransformObservation(game, lambda obs: {"clock": 0, "screen": obs}, space)


@pytest.mark.parametrize(
    ("build", "channels"),
    [
        (lambda game: VecFrameStack(vector(game), 4), 1),
        (lambda game: VecTransposeImage(VecFrameStack(vector(game), 4)), 1),
        (lambda game: VecTransposeImage(VecFrameStack(vector(game), 4)), 4),
        (lambda game: vector(FrameStackObservation(game, 2)), 1),
        (lambda game: vector(in_a_dict(game)), 1),
    ],
)
def test_the_newest_channels_are_recorded(build, channels):
    record = RecordBuffer((6, 8), channels, 100)
    eval_model(1, build(Picture(5, 9)), Constant(), buffer=record)
    assert captions(record) == [[9, 0, t] for t in range(5)]
    assert captions(record, 0)[-1] == [9, 0, 5 - channels]


@pytest.mark.parametrize(("res", "channels"), [((8, 6), 1), ((6, 8), 3)])
def test_a_record_of_the_wrong_size_is_refused_before_any_step(res, channels):
    game = Picture()
    with pytest.raises(ValueError, match="cannot hold pictures"):
        eval_model(1, game, Constant(), buffer=RecordBuffer(res, channels))
    assert game.episode == -1


def test_records_without_frames_take_any_observation():
    frameless, dummy = FramelessRecordBuffer(size=50), DummyRecordBuffer()
    returns, _ = warm_up([frameless, dummy], 1, Counter(), Constant(), mean_ep_len=5)
    assert (len(returns), len(frameless), len(dummy)) == (9, 45, 45)


def test_records_that_collection_cannot_fill_are_refused():
    with pytest.raises(ValueError, match="expects features"):
        eval_model(
            1, Counter(), Constant(), buffer=FramelessRecordBuffer(dtypes=["uint8", "float32", "int16"])
        )
    with pytest.raises(ValueError, match="record of int8"):
        eval_model(1, Picture(), Constant(), buffer=RecordBuffer((6, 8), 1, dtypes=["int8", "float32"]))
    with pytest.raises(ValueError, match="capacity"):
        warm_up(DummyRecordBuffer(), 1, Counter(), Constant(), mean_ep_len=5)
