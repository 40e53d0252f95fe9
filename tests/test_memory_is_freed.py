"""What is called again and again leaves no reference cycle, which would hold memory until a collection."""

import gc
import pickle
from functools import partial
from types import FunctionType

import numpy as np
import pytest
import torch
from torchrl.data import RandomSampler, SliceSampler

import replaybank
from replaybank import Bank, Mixture
from replaybank.adapters.torch import Transitions
from replaybank.adapters.torchrl import CompressedStorage
from tests.adapters.test_tianshou_buffer import Feed
from tests.adapters.torchrl.twins import Steps, buffer_over
from tests.bank import numbered
from tests.play import Play


def is_ours_or_holds_an_array(value):
    owner = value if type(value) is FunctionType else type(value)
    holds = any(issubclass(type(each), np.ndarray | torch.Tensor) for each in gc.get_referents(value))
    return holds or str(owner.__module__).startswith("replaybank")


def left_by(call):
    """The types of what only the garbage collector would free. The first call may import and cache."""
    call()
    gc.freeze()  # so that what other tests left is not counted
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        call()
        gc.collect()
        return [type(value) for value in gc.garbage if is_ours_or_holds_an_array(value)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_bank(tmp_path, on_disk):
    bank = numbered.add(numbered.new(tmp_path / "bank" if on_disk else None, prioritized=True), 400)
    recorder = bank.recorder()
    fields = {"large": numbered.rows(0, 80), "small": numbered.rows(0, 1)}

    def use():
        numbered.add(bank, 30)
        recorder.add(numbered.picture(0), 0, 0, numbered.picture(1), True, False, **fields)
        bank.add_chunk(pickle.loads(pickle.dumps(recorder.take())))
        for source in (bank, bank.on("cpu"), bank.view(ids=bank.ids[:50])):
            source.sample(8, n_steps=3)
            source.sample_sequences(2, 4)
            source.sample_windows(2, obs=(0, 1))
            source.sample_episodes(2)
        Mixture([bank, bank.copy()], [1, 1]).sample(8)
        Transitions(bank).__getitems__([0, 1])
        numbered.update(bank, bank.ids[:4], 1)
        bank.update_priorities(bank.ids[:4], np.ones(4))
        bank.save(tmp_path / "snapshot")
        Bank.load(tmp_path / "snapshot")

    assert left_by(use) == []


def test_a_flush_and_a_reader_that_follows_it(tmp_path):
    bank = numbered.add(numbered.new(tmp_path), 400)
    bank.flush()
    reader = Bank.open(tmp_path, readonly=True)

    def follow():
        numbered.add(bank, 30).flush()
        numbered.check(reader.get(bank.ids[-1:]))

    assert left_by(follow) == []


def test_an_sb3_buffer():
    play = Play()
    buffer = replaybank.CompressedReplayBuffer(100, play.space, play.action_space, "cpu")
    assert left_by(lambda: (play.fill(60, buffer), buffer.sample(8))) == []


@pytest.mark.parametrize("sampler", [RandomSampler, partial(SliceSampler, slice_len=4)])
def test_a_torchrl_storage(sampler):
    buffer, steps = buffer_over(CompressedStorage(50), sampler), Steps()
    assert left_by(lambda: (buffer.extend(steps(30).reshape(-1)), buffer.sample())) == []


def test_a_tianshou_buffer():
    feed = Feed(nested=True)
    assert left_by(lambda: (feed.ours.add(feed.batch([0, 1, 2])), feed.ours.sample(8))) == []
