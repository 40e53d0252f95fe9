"""Whatever is a view of a `LazyTensorStorage` is a view of ours, for writes and for later reads."""

import numpy as np
import pytest
import torch

from replaybank.storage.frames import FrameStore
from tests.adapters.torchrl.twins import Steps, Twins, assert_equal

OF_STEPS = {
    "iteration": lambda b: list(b[:])[2:5],
    "split": lambda b: b[:].split(5)[1:],
    "chunk": lambda b: b[1:].chunk(2)[:1],
    "reshape": lambda b: [b[:8].reshape(2, 4).permute(1, 0)[1:3], b[8:].view(-1)],
    "unflatten": lambda b: b[:8].unflatten(0, (2, 4)).unbind(1)[:2],
    "unsqueeze": lambda b: [b[3].unsqueeze(0), b[4:5].squeeze(0)],
    "no change": lambda b: [b[:2].detach(), b[2:4].contiguous(), b[4:6].cpu(), b[6:8].data],
    "a tensor of one index": lambda b: [
        b[:][torch.tensor(3)],
        b.storage[torch.tensor(5)],
        b[torch.tensor(7)],
    ],
    "copies": lambda b: [
        b[::2].contiguous(),
        b[:].clone(),
        b[:][[1, 2]],
        b[:8].view(2, 4).permute(1, 0).reshape(-1),
    ],
}
OF_IMAGES = {
    "within": lambda x: [x[1:, -1], x[..., 9, 9], x[2, 0, 0, 0], x[-1, 4:]],
    "iteration": lambda x: list(x[3]),
    "channel-last": lambda x: [x.permute(0, 2, 3, 1)[2:4], x.movedim(0, -1)[..., 7], x[0].mT],
    "across images": lambda x: [x.flatten()[2000:7000:3], x.view(-1, 24)[90:100], x.flatten(0, 1)[::5]],
    "functions": lambda x: [torch.narrow(x, 0, 1, 2), torch.atleast_2d(x[5, 0, 0]), x[6].diagonal()],
    "no change": lambda x: [x[0].to("cpu"), x[1].byte(), x[2].type_as(x[2])],
    "keywords": lambda x: [torch.squeeze(input=x[1:2]), x[np.array(3)]],
    "another dtype": lambda x: [x[4:].view(torch.int32)[1, 2:]],
    "copies": lambda x: [x.long(), x[:, 0].flatten(), x[[1, 2]], x[True]],
}


def check_views(twins, take):
    ours, theirs = twins.both(take)
    for change in (lambda x: x.zero_(), lambda x: x.apply_(lambda y: y + 1)):
        for view in (*ours, *theirs):
            view.add_(3) if torch.is_tensor(view) else change(view.select("pixels", "action"))
        twins.check(1)
    twins.play(12)
    for one, other in zip(ours, theirs, strict=True):
        assert_equal(one, other)


@pytest.mark.parametrize("name", OF_STEPS)
def test_views_of_steps(name):
    check_views(Twins(12).play(12), OF_STEPS[name])


@pytest.mark.parametrize("name", OF_IMAGES)
def test_views_of_images(name):
    check_views(Twins(12).play(10), lambda buffer: OF_IMAGES[name](buffer["pixels"]))


def test_views_with_two_dimensions():
    check_views(Twins(24, 2, 2).play(12), lambda b: [*list(b[:])[1], b.storage[:].flatten()[3:9]])


def test_a_view_of_a_view_is_indexed_and_written_by_index():
    twins, at = Twins(12).play(12), torch.tensor([7, 2])
    for images in twins.both(lambda buffer: buffer["pixels"]):
        images[:, 1:, 9][at, 0] = 5
        images.movedim(0, 1)[2, at] = 6
        images[3:5].flatten()[at + 2300] = 7
        images[8, 0] = images[9, 1]
    twins.check(1)
    assert_equal(*twins.both(lambda buffer: buffer["pixels"].permute(0, 2, 3, 1)[at, 9]))
    assert_equal(*twins.both(lambda buffer: buffer["pixels"][:, None].expand(-1, 3, -1, -1, -1)[at]))


def test_a_buffer_is_extended_with_a_view_of_itself():
    twins = Twins(12).play(9)
    twins.ours.extend(twins.ours[:6].exclude("index"))
    twins.theirs.extend(twins.theirs[:6].exclude("index").clone())  # It refuses the view itself.
    twins.check(1)


def test_a_view_decodes_only_the_steps_that_are_used(monkeypatch):
    buffer, decoded, fetch = Twins().play(48).ours, [], FrameStore.fetch
    monkeypatch.setattr(FrameStore, "fetch", lambda *args: decoded.append(len(args[1])) or fetch(*args))
    steps, grid = list(buffer[:]), buffer[:].reshape(6, 8)["pixels"][:, :, -1]
    assert (steps[5]["pixels"].sum(), grid[[1, 2], [0, 0]].shape, decoded) == (18, (2, 24, 24), [1, 2])


def test_changes_that_cannot_reach_the_storage_are_refused():
    twins = Twins(12).play(12)
    images = twins.ours[3]["pixels"]
    for array in (images.numpy(), np.asarray(images), twins.ours[3].numpy()["pixels"]):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0
    with pytest.raises(RuntimeError, match="in place"):
        images.transpose_(1, 2)
    assert np.array(images).flags.writeable and images.clone().numpy().flags.writeable
    twins.check(1)


def test_a_gradient_with_respect_to_stored_images():
    twins = Twins(4).extend(Steps(dtype=torch.float32)(4)[0])
    inputs = twins.both(lambda buffer: buffer["pixels"].detach().requires_grad_())
    assert_equal(*(torch.autograd.grad(x.square().sum(), x)[0] for x in inputs))
