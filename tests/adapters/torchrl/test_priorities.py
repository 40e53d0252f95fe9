"""TorchRL's prioritized samplers. Their compiled trees load only beside one torch, so plain ones stand in."""

from functools import partial

import numpy as np
import pytest
import torch
from torchrl.data import PrioritizedSampler, PrioritizedSliceSampler, TensorDictPrioritizedReplayBuffer
from torchrl.data.replay_buffers.samplers import prioritized

from replaybank.adapters.torchrl import CompressedStorage
from tests.adapters.torchrl.twins import Twins, assert_equal, buffer_over


class Tree:
    """Like the compiled one, it answers a tensor with a tensor, and anything else with NumPy."""

    def __init__(self, reduce, identity, size):
        self.reduce, self.values = reduce, np.full(size, identity, np.float32)

    def __getitem__(self, index):
        found = self.values[np.asarray(index)]
        return torch.as_tensor(found) if torch.is_tensor(index) else found

    def __setitem__(self, index, values):
        self.values[np.asarray(index)] = np.asarray(values)

    def query(self, start, stop):
        return float(self.reduce(self.values[start:stop]))

    def scan_lower_bound(self, mass):
        found = np.searchsorted(self.values.cumsum(), np.asarray(mass)).clip(max=len(self.values) - 1)
        return torch.as_tensor(found) if torch.is_tensor(mass) else found


@pytest.fixture(autouse=True)
def plain_trees(monkeypatch):
    for bits in (32, 64):
        monkeypatch.setattr(prioritized, f"SumSegmentTreeFp{bits}", partial(Tree, np.sum, 0))
        monkeypatch.setattr(prioritized, f"MinSegmentTreeFp{bits}", partial(Tree, np.min, np.inf))


SAMPLERS = {
    "steps": partial(PrioritizedSampler, 48, alpha=0.7, beta=0.5),
    "slices": partial(PrioritizedSliceSampler, 48, alpha=0.7, beta=0.5, slice_len=4),
}


def train(twins):
    for length in (11, 8, 13):
        twins.play(length)
        ours, theirs = twins.both(lambda buffer: buffer.sample())
        assert_equal(ours, theirs)
        for buffer, batch in ((twins.ours, ours), (twins.theirs, theirs)):
            buffer.update_tensordict_priority(batch.set("td_error", 1.0 + batch["pixels"][:, -1, 9, 9]))
        twins.check(1)
    assert len(twins.ours.sample()["priority_weight"].unique()) > 1


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("ndim", [1, 2])
def test_batches_and_weights_are_equal_as_priorities_change(sampler, ndim):
    train(Twins(48, ndim, 2, sampler=SAMPLERS[sampler]))


def test_the_prioritized_buffer_class():
    def build(sampler, **options):
        return TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, **options)

    train(Twins(n_envs=2, cls=build))


def test_priorities_are_saved_with_the_storage(tmp_path):
    twins = Twins(n_envs=2, sampler=SAMPLERS["steps"])
    train(twins)
    twins.ours.dumps(tmp_path)
    twins.ours = buffer_over(CompressedStorage(48), SAMPLERS["steps"])
    twins.ours.loads(tmp_path)
    twins.both(lambda buffer: buffer.set_rng(torch.Generator().manual_seed(1)))
    twins.check()
