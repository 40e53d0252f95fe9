"""`Transitions`, alone and under a real `DataLoader`."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.utils import data

from replaybank import Bank, CompressedReplayBuffer
from replaybank.adapters.torch import Transitions
from tests.play import Play, assert_same

OBSERVED = spaces.Dict(
    image=spaces.Box(0, 255, (2, 24, 24), np.uint8), rest=spaces.Tuple([spaces.Discrete(256)])
)


def observed(step):
    return {
        "image": np.random.default_rng(step).integers(0, 256, (2, 24, 24), np.uint8),
        "rest": (step % 256,),
    }


def add(bank, steps):
    for t in steps:
        bank.add(observed(t), t % 3, t, observed(t + 1), t % 7 == 6, False, latent=np.full(128, t))
    return bank


def filled(**options):
    """It holds steps 10 to 49."""
    fields = {"latent": spaces.Box(0, np.inf, (128,))}
    return add(Bank(40, OBSERVED, spaces.Discrete(3), fields=fields, **options), range(50))


def assert_same_tensors(ours, theirs):
    assert type(ours) is type(theirs)
    th.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_items_are_the_transitions_oldest_first():
    bank = filled()
    dataset = Transitions(bank)
    assert [item.reward for item in dataset] == list(range(10, 50))
    assert_same(dataset[-1].next_obs, {**observed(50), "rest": (np.int64(50),)})
    assert dataset[np.int64(3)].fields["latent"].tolist() == [13] * 128


def test_a_batch_is_decoded_in_one_call_and_both_collations_agree(monkeypatch):
    bank, calls, get = filled(), [], Bank.get
    dataset = Transitions(bank, n_steps=3, gamma=0.5)
    expected = data.default_convert(bank.get([14, 49, 14], n_steps=3, gamma=0.5))
    monkeypatch.setattr(Bank, "get", lambda *args, **options: calls.append(args) or get(*args, **options))
    for collate in (None, dataset.collate):
        [batch] = data.DataLoader(data.Subset(dataset, [4, 39, 4]), 3, collate_fn=collate)
        assert_same_tensors(batch, expected)
    assert len(calls) == 2
    [batch] = data.DataLoader(dataset + dataset, 3, sampler=[44, 39, 4], collate_fn=dataset.collate)
    assert_same_tensors(batch, expected)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_banks_in_memory_and_on_disk(tmp_path, start):
    bank, on_disk = filled(), filled(directory=tmp_path)
    workers = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
    loader = data.DataLoader(Transitions(bank) + Transitions(on_disk), 20, **workers)
    for batch, ids in zip(loader, [*bank.ids.reshape(2, 20)] * 2, strict=True):
        assert_same_tensors(batch, data.default_convert(bank.get(ids)))
    add(on_disk, [50])  # The workers have left the writer its lock.


def test_a_bank_on_disk_reaches_a_worker_as_its_path(tmp_path):
    with filled(directory=tmp_path) as bank:
        assert len(pickle.dumps(Transitions(bank))) < 1000
    for source in (bank, Bank.open(tmp_path, readonly=True)):
        assert pickle.loads(pickle.dumps(Transitions(source)))[39].reward == 49


@pytest.mark.parametrize("on_disk", [False, True])
def test_adding_moves_no_item_and_one_that_is_pushed_out_is_an_error(tmp_path, on_disk):
    bank = filled(directory=tmp_path if on_disk else None)
    dataset = Transitions(bank)
    add(bank, range(50, 55)).flush()
    assert (len(dataset), dataset[5].reward) == (40, 15)
    with pytest.raises(KeyError, match="Item 4 has been pushed out"):
        dataset[4]


def test_a_forked_worker_never_reads_a_slot_that_the_writer_has_reused(tmp_path):
    bank = filled(directory=tmp_path)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = data.DataLoader(Transitions(bank), 40, **options)
    assert [batch.fields["latent"][0, 0] for batch in loader] == [10]
    add(bank, range(50, 100)).flush()
    with pytest.raises(KeyError, match="pushed out"):
        list(loader)


def test_an_sb3_buffers_bank():
    play = Play(n_envs=2)
    play.fill(9, buffer := play.build(CompressedReplayBuffer, 100))
    [batch] = data.DataLoader(Transitions(buffer.bank), 100)
    assert_same(batch.obs.numpy(), buffer.observations[:9].reshape(18, *play.space.shape))
    with pytest.raises(TypeError, match=r"\.bank"):
        Transitions(buffer)


def test_mistakes():
    dataset = Transitions(filled())
    for index, error in [(40, IndexError), (-41, IndexError), (1.0, TypeError), (slice(2), TypeError)]:
        with pytest.raises(error):
            dataset[index]
    with pytest.raises(ValueError, match="n_steps"):
        Transitions(filled(), n_steps=0)
    assert list(Transitions(Bank(1, OBSERVED, spaces.Discrete(3)))) == []


def test_the_example_learns():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/bank_offline.py"))["main"]
    scores = main(["--random-episodes", "1000", "--fresh-episodes", "100"])
    assert scores["its best tenth"] > 2 * scores["random play"]
    assert scores["after the mixture"] > 2 * scores["random play"]


def test_a_subclass_changes_each_item_once_however_it_is_read():
    class OneByOne(Transitions):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return item._replace(reward=item.reward + 1)

    class ByBatch(Transitions):
        def __getitems__(self, indices):
            return [item._replace(reward=item.reward + 1) for item in super().__getitems__(indices)]

    bank = Bank(9, spaces.Box(0, 9, (1,)), spaces.Discrete(2))
    bank.add_episode(np.arange(5)[:, None], np.zeros(4), np.arange(4), terminated=True)
    for dataset in (OneByOne(bank), ByBatch(bank)):
        assert dataset[2].reward == 3
        for source, collate in (
            (dataset, None),
            (dataset, dataset.collate),
            (data.Subset(dataset, range(4)), None),
        ):
            assert next(iter(data.DataLoader(source, 4, collate_fn=collate))).reward.tolist() == [1, 2, 3, 4]
