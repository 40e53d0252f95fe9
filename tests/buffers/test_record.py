import pickle

import numpy as np
import pytest

import replaybank
from replaybank import BaseRecordBuffer, DummyRecordBuffer, FramelessRecordBuffer, RecordBuffer
from tests.play import assert_same


def picture(number):
    frame = np.zeros((30, 40, 3), np.uint8)
    frame[number % 30, :, number % 3] = number + 1
    return frame


def copies(buffer, folder):
    buffer.save(folder / "saved")
    return [buffer, pickle.loads(pickle.dumps(buffer)), replaybank.load(folder / "saved")]


@pytest.mark.parametrize("cls", [RecordBuffer, FramelessRecordBuffer])
@pytest.mark.parametrize("features", [(), (np.int16, np.int16), (np.uint8, np.float64)])
def test_a_ring_of_steps(cls, features, tmp_path):
    buffer = cls(res=(30, 40), size=5, dtypes=[np.uint8, np.float32, *features])
    for number in range(3):
        buffer.add(picture(number), number / 2, number, (number, 7) if features else None)
    assert len(buffer) == 3
    for each in copies(buffer, tmp_path):
        for number in range(3, 7):
            each.add(picture(number), number / 2, number, (number, 7) if features else None)
        numbers = [5, 6, 2, 3, 4]
        assert (type(each), len(each), each.pos) == (cls, 5, 2)
        assert_same(each.actions, np.uint8(numbers))
        assert_same(each.rewards, np.float32(numbers) / 2)
        assert (
            [tuple(row) for row in each.features] == [(n, 7) for n in numbers]
            if features
            else not each.features
        )
        if cls is RecordBuffer:
            assert_same(each.frames[:], np.array([picture(number).transpose(2, 0, 1) for number in numbers]))
        else:
            assert each.frames is None


def test_the_default_record_starts_small():
    buffer = RecordBuffer()
    assert isinstance(buffer, BaseRecordBuffer)
    assert buffer.frames.shape == (40000, 3, 240, 320)
    assert buffer.nbytes < 1e6 < 9e9 < buffer.plain_nbytes


@pytest.mark.parametrize("actions", [[1, 300, -2], [[0.25, -1], [2, 3]]])
def test_actions_of_any_kind_are_kept_whole(actions, tmp_path):
    buffer = FramelessRecordBuffer(size=len(actions))
    for action in actions:
        buffer.add(None, 0, action)
    for each in copies(buffer, tmp_path):
        assert each.actions.tolist() == actions


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ((picture(1).transpose(2, 0, 1), 1, 1, [1]), "frame has shape"),
        ((picture(1) / 2, 1, 1000, [1]), "would lose data"),
        ((picture(1), [1, 2], 1, [1]), "reward has shape"),
        ((picture(1), 1, [1, 2], [1]), "action has shape"),
        ((picture(1), 1, 1, [256]), "would lose data"),
        ((picture(1), 1, 1), "Got 0 features"),
    ],
)
def test_a_bad_step_changes_nothing(step, message):
    buffer = RecordBuffer((30, 40), 3, 1, [np.uint8, np.float32, np.uint8])
    buffer.add(picture(0), 9, 9, [9])
    with pytest.raises(ValueError, match=message):
        buffer.add(*step)
    assert_same(
        (buffer.rewards, buffer.actions, buffer.features), (np.float32([9]), np.uint8([9]), np.uint8([[9]]))
    )
    assert_same(buffer.frames[0], picture(0).transpose(2, 0, 1))


def test_the_dummy_only_counts(tmp_path):
    buffer = DummyRecordBuffer()
    for _ in range(3):
        buffer.add(picture(0), 1, 1)
    assert [(len(each), each.nbytes) for each in copies(buffer, tmp_path)] == [(3, 0)] * 3
