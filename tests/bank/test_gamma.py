"""A bank has a discount of its own, which every reader uses unless it is given another."""

import copy
import pickle

import numpy as np
import pytest

from replaybank import Bank, Mixture
from replaybank.adapters.torch import Transitions
from tests.bank import twin
from tests.bank.twin import World


def test_every_reader_uses_it_unless_it_is_given_another():
    world = World(60, gamma=0.5).play(50)
    bank = world.bank
    view, tensors = bank.view(bank.episodes), bank.on("cpu")
    for gamma in (0.5, 0, 1):
        for batch in (
            bank.sample(20, n_steps=3),
            bank.sample(20, n_steps=3, gamma=None),
            bank.get(bank.ids, n_steps=3),
            next(bank.batches(20, n_steps=3)),
            view.sample(20, n_steps=3),
        ):
            twin.assert_batch(bank, batch, world.twin, 3, gamma)
        expected = bank.get(bank.ids, n_steps=3, gamma=gamma)
        assert np.array_equal(tensors.get(bank.ids, n_steps=3).discount, expected.discount)
        assert Transitions(bank, n_steps=3)[0].discount == expected.discount[0]
        assert set(Mixture([bank, view], [1, 1]).sample(20).discount) <= {0, gamma}
        assert view.gamma == tensors.gamma == gamma
        twin.assert_batch(bank, bank.sample(20, n_steps=3, gamma=0.25), world.twin, 3, 0.25)
        twin.assert_batch(bank, bank.sample(20, n_steps=3, gamma=0), world.twin, 3, 0)
        bank.gamma = 0 if gamma else 1


def test_it_is_saved_and_copied(tmp_path):
    bank = World(60).play(50).bank
    assert bank.gamma == 0.99
    bank.gamma = np.float32(0.5)
    bank.save(tmp_path / "saved")
    for other in (
        Bank.load(tmp_path / "saved"),
        pickle.loads(pickle.dumps(bank)),
        copy.deepcopy(bank),
        bank.copy(),
        bank.select(len),
        bank.view(bank.episodes).copy(),
        Bank.concatenate([bank, World(9).bank]),
    ):
        assert other.gamma == other.sample(20).discount.max() == 0.5
    assert (bank.copy(gamma=0.25).gamma, bank.gamma) == (0.25, 0.5)


def test_a_bank_on_disk_keeps_one_that_was_assigned_after_its_last_step(tmp_path):
    with World(60, directory=tmp_path, gamma=0.25).play(50).bank as bank:
        bank.flush()
        reader = Bank.open(tmp_path, readonly=True)
        assert reader.gamma == 0.25
        bank.gamma = 0.5
        bank.flush()
        assert reader.sample(20).discount.max() == 0.5
        bank.gamma = 0.75
    assert Bank.load(tmp_path).gamma == 0.75


@pytest.mark.parametrize("gamma", [-0.1, 1.5, np.nan, "0.9"])
def test_one_out_of_range_is_refused_and_changes_nothing(gamma, tmp_path):
    with pytest.raises(ValueError, match="gamma"):
        World(9, gamma=gamma, directory=tmp_path / "bank")
    assert not list(tmp_path.iterdir())
    bank = World(9).bank
    with pytest.raises(ValueError, match="gamma"):
        bank.gamma = gamma
    assert bank.gamma == 0.99
