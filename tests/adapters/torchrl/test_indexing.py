"""Reading and writing by index, and writes that are refused."""

import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import ReplayBuffer, TensorDictRoundRobinWriter

from replaybank.adapters.torchrl import CompressedStorage
from tests.adapters.torchrl.twins import Steps, Twins, assert_equal, buffer_over
from tests.interrupts import interrupted

SOME = torch.tensor([7, 2, -1])
NEXT = "next", "pixels"


@pytest.mark.parametrize("length", [3, 11], ids=["part full", "wrapped"])
@pytest.mark.parametrize("ndim", [1, 2])
def test_every_kind_of_index_reads_the_same(ndim, length):
    twins = Twins(48, ndim, 3).play(10).play(length)
    mask = torch.arange(len(twins.theirs.storage[:])) % 3 == 0
    for index in (3, -2, np.int64(4), slice(2, 9, 3), [1, 0], SOME, SOME.numpy(), SOME[None], mask, ...):
        assert_equal(*twins.both(lambda buffer, index=index: buffer.storage[index]))
    for read in [
        lambda b: b[1:2],
        lambda b: b["pixels"][1:, -1],
        lambda b: b[:][NEXT][..., 9, 9],
        lambda b: b[:]["pixels"].float().mean(),
        lambda b: b[:].reshape(-1)[SOME],
        lambda b: b[:].clone(),
        lambda b: torch.cat([b[:2], b[1:3]]),
        lambda b: torch.tensor(b["pixels"].numpy()),
        lambda b: b.storage.flatten()[SOME],
        lambda b: b.storage[SOME,],
        lambda b: b.storage.contains(torch.tensor([0, 99])),
    ]:
        assert_equal(*twins.both(read))
    with pytest.raises(IndexError):
        twins.ours.storage[torch.tensor([len(mask)])]


@pytest.mark.parametrize("length", [30, 60], ids=["part full", "wrapped"])
def test_writes_by_index_change_the_same_steps(length):
    twins, new = Twins().play(length // 2).play(length // 2), Steps(2)(3)[1].set("index", torch.arange(3))
    at = torch.tensor([7, 2, 20])
    for write in [
        lambda b: b.__setitem__(at, new),
        lambda b: b.__setitem__(11, new[1]),
        lambda b: b.__setitem__(slice(3, 6), new),
        lambda b: b.__setitem__(at + 1, TensorDict(latent=torch.ones(3, 5), batch_size=[3])),
        lambda b: b.__setitem__(at + 2, new.select(NEXT)),
        lambda b: b.set_at_("latent", torch.full((3, 5), 2.0), at),
        lambda b: b.set_at_("pixels", new[NEXT], at + 3),
        lambda b: b["pixels"].__setitem__((4, slice(2), 5), 77),
        lambda b: b[12:15]["pixels"].add_(1),
        lambda b: b[15:18].update_(new),
        lambda b: b.set_(NEXT, b["pixels"].flip(0)),
        lambda b: b.update_(b[:].select("pixels", "latent").apply(lambda x: x + 1)),
        lambda b: b.writer.write_at(at + 4, new.clone()),
    ]:
        twins.both(write)
        twins.check(1)
    twins.play(30).check()


def test_writes_by_index_with_two_dimensions():
    twins, new = Twins(48, 2, 3).play(12), Steps(3, episode=4)(2).set("index", torch.zeros(3, 2, dtype=int))
    for write in [
        lambda b: b.storage.__setitem__((torch.tensor([5, 1]), torch.tensor([0, 2])), new[0]),
        lambda b: b.storage.__setitem__(3, new[:, 1]),
        lambda b: b.storage.__setitem__(slice(9, 11), new[:, 0]),
        lambda b: b.storage.__setitem__(slice(7, 9), new.transpose(0, 1)),
        lambda b: b.__setitem__((1, slice(9, 11)), new[2]),
    ]:
        twins.both(write)
        twins.check(1)


def test_writing_a_sampled_batch_back_leaves_its_images_where_they_are():
    twins = Twins(writer=partial(TensorDictRoundRobinWriter, track_generations=True)).play(40)
    before = twins.ours.storage.nbytes
    for _ in range(10):
        for buffer in (twins.ours, twins.theirs):
            batch = buffer.sample()
            index, generation = batch["index"], batch.pop("index_generation")
            buffer[index] = batch.set("latent", batch["latent"] + 1)
            buffer.update_if_present(index=index, generation=generation, patch={"action": index})
    twins.check()
    assert twins.ours.storage.nbytes == before


def test_a_batch_does_not_change_when_its_steps_are_overwritten():
    twins = Twins().play(48)
    batches = twins.both(lambda buffer: (buffer.sample(), buffer.storage[SOME,]))
    twins.play(48)
    for ours, theirs in zip(*batches, strict=True):
        assert_equal(ours, theirs)


def test_empty_starts_again():
    twins = Twins().play(30)
    twins.both(lambda buffer: buffer.empty())
    assert len(twins.ours) == 0
    twins.play(7).check()


def test_a_refused_write_changes_nothing():
    twins = Twins(cls=ReplayBuffer).play(20)
    good = Steps()(4)[0]
    for data, message in [
        (good.clone().set("extra", good["action"]), "it adds 'extra'"),
        (good.exclude(NEXT), r"it lacks \('next', 'pixels'\)"),
        (good.clone().set("pixels", good["pixels"][:, 1:]), "'pixels' has shape"),
        (good.clone().set("pixels", good["pixels"] + 0.5), "would lose data"),
        (good.clone().set("action", torch.full((4,), torch.nan)), "would lose data"),
        (good.clone().set_non_tensor("action", "left"), "only dense tensors"),
        (lazy_stack([good[0], good[1].exclude("action")]), "different keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            twins.ours.extend(data)
    with pytest.raises(TypeError, match="Wrap it in a TensorDict"):
        twins.ours.extend(good["pixels"])
    with pytest.raises(ValueError, match="it adds 'extra'"):
        twins.ours[:4] = good.clone().set("extra", good["action"])
    with pytest.raises(ValueError, match="has shape"):
        twins.ours[:3] = good
    with pytest.raises(IndexError, match="48 is out of"):
        twins.ours[[0, 1, 2, 48]] = good
    twins.check()
    twins.play(40).check()
    with pytest.raises(RuntimeError, match="locked"):
        twins.ours["extra"] = torch.zeros(48)


def test_bad_arguments_and_an_empty_storage():
    for arguments, name in [({"max_size": 0}, "max_size"), ({"max_size": 9, "ndim": 1.5}, "ndim")]:
        with pytest.raises(ValueError, match=name):
            CompressedStorage(**arguments)
    with pytest.raises(RuntimeError, match="empty"):
        CompressedStorage(9)[0]
    with pytest.raises(ValueError, match="change ndim"):
        buffer_over(CompressedStorage(9, ndim=2)).add(Steps()(1)[0, 0])


def test_an_interrupted_write_stores_all_of_its_keys_or_none():
    old, new, outcomes = Steps()(6)[0], Steps(2)(9)[1, 5:], set()
    for line in range(0, 10_000, 23):
        storage = CompressedStorage(6)
        storage.set(torch.arange(6), old)
        if not interrupted(partial(storage.set, torch.arange(4), new), line):
            break
        outcomes.add(stored := bool(storage[0]["pixels"][0, 0, 0] == 2))
        assert_equal(storage[:], (torch.cat([new, old[4:]]) if stored else old).to("cpu"))
    assert outcomes == {False, True}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_process_cannot_write():
    buffer = Twins().play(20).ours
    with pytest.raises(RuntimeError, match="cannot be shared"):
        multiprocessing.get_context("spawn").Process(target=len, args=(buffer.storage,)).start()

    def child():
        assert buffer.sample().shape == (12,)
        with pytest.raises(RuntimeError, match="only by the process that made it"):
            buffer.extend(Steps()(4)[0])

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, len(buffer)) == (0, 20)
