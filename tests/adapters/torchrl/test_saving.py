"""`dumps` and `loads`, state dicts and pickles."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torchrl.data import FlatStorageCheckpointer, SliceSampler

from replaybank.adapters.torchrl import CompressedStorage
from tests.adapters.torchrl.twins import Twins, assert_equal, buffer_over

SLICES = partial(SliceSampler, slice_len=4)


def dumped(old, new, folder):
    old.dumps(folder)
    new.loads(folder)
    return new


def through_state_dict(old, new, folder):
    torch.save(old.state_dict(), folder / "buffer.pt")
    new.load_state_dict(torch.load(folder / "buffer.pt", weights_only=False))
    torch.save(old.storage.state_dict(), folder / "storage.pt")
    new.storage.load_state_dict(torch.load(folder / "storage.pt", weights_only=True))
    return new


def pickled(old, *_):
    return pickle.loads(pickle.dumps(old))


def copied(old, *_):
    return copy.deepcopy(old)


@pytest.mark.parametrize("reopen", [dumped, through_state_dict, pickled, copied])
@pytest.mark.parametrize("ndim", [1, 2])
def test_a_saved_buffer_goes_on_as_if_it_had_not_stopped(reopen, ndim, tmp_path):
    twins = Twins(50, ndim, 3, sampler=SLICES)
    for length in (8, 14, 12):  # it is saved empty, part full and wrapped
        twins.ours = reopen(twins.ours, buffer_over(CompressedStorage(50, ndim=ndim), SLICES), tmp_path)
        if len(twins.theirs):
            twins.check()
        twins.play(length).check()


def test_a_folder_of_version_4_opens():
    """It holds what `twins.ours.storage.dumps` wrote for these twins."""
    twins, storage = Twins(50, 2, 3).play(12).play(12), CompressedStorage(50, ndim=2)
    storage.loads(Path(__file__).parents[2] / "data/version4/torchrl")
    assert_equal(storage[:], twins.theirs.storage[:])


def test_a_refused_load_changes_nothing(tmp_path):
    twins = Twins().play(30)
    Twins(40).play(9).ours.storage.dumps(tmp_path / "smaller")
    Twins(48, 2).play(9).ours.storage.dumps(tmp_path / "two dimensions")
    twins.theirs.storage.dumps(tmp_path / "theirs")
    twins.ours.storage.dumps(tmp_path / "cut")
    (file,) = (tmp_path / "cut").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    for name, message in [
        ("smaller", r"CompressedStorage\(40, ndim=1\)"),
        ("two dimensions", "ndim=2"),
        ("theirs", "not saved by a CompressedStorage"),
        ("cut", "cut off"),
    ]:
        with pytest.raises(ValueError, match=message):
            twins.ours.storage.loads(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        twins.ours.storage.loads(tmp_path / "missing")
    with pytest.raises(ValueError, match="not saved by a CompressedStorage"):
        twins.ours.storage.load_state_dict(twins.theirs.storage.state_dict())
    twins.check()


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.update(length=49),
        lambda state: state["contents"].update(rows=47),
        lambda state: state["contents"]["arrays"].pop(),
        lambda state: state["contents"]["images"][0].update(tensors=[0, 1]),
        lambda state: state["contents"]["layout"]["entries"][0].update(shape=[4, 24, 25]),
        lambda state: state["contents"]["layout"]["entries"][0].update(dtype="os.system"),
    ],
)
def test_a_damaged_state_is_refused(damage):
    state = Twins().play(30).ours.storage.state_dict()
    damage(state)
    with pytest.raises(ValueError, match="damaged"):
        CompressedStorage(48).load_state_dict(state)


def test_another_checkpointer_is_refused():
    with pytest.raises(ValueError, match="its own format"):
        buffer_over(CompressedStorage(9), checkpointer=FlatStorageCheckpointer())
