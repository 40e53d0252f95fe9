"""The stand-in finds the mistakes that it is there to find."""

import numpy as np
import pytest
import torch

from replaybank.device import cuda
from replaybank.device.backend import Card, Launch

pytest.importorskip("cuda.bindings.driver")

from tests.device.stand_in.hardware import Fault

MOVE = Launch("move", blocks=1, threads=32, shared_bytes=0, job_at=0, outs=())


def move(source, target, size):
    """Launch the kernel that copies between two addresses, on card 0."""
    page = torch.tensor([16, 1, source, target, size], device="cuda")
    cuda.kernels_on(Card(0, 13)).launch(MOVE, torch.cuda.current_stream().cuda_stream, page.data_ptr(), [])


def test_a_kernel_runs_when_it_is_waited_for(stand_in):
    source = torch.arange(100, dtype=torch.uint8, device="cuda")
    target = torch.zeros(100, dtype=torch.uint8, device="cuda")
    move(source.data_ptr(), target.data_ptr(), 100)
    stream = stand_in.cards[0].default_stream
    assert stream.finished < stream.queued
    del source  # which is freed in the stream's order
    assert target.tolist() == list(range(100))


@pytest.mark.parametrize("mistake", ["past the end", "on the host", "on another card", "freed"])
def test_a_kernel_may_touch_only_its_cards_memory(stand_in, mistake):
    target = torch.empty(100, dtype=torch.uint8, device="cuda")
    device = {"on the host": "cpu", "on another card": "cuda:1"}.get(mistake, "cuda")
    source = torch.empty(99 if mistake == "past the end" else 100, dtype=torch.uint8, device=device)
    address = source.data_ptr()
    if mistake == "freed":
        del source
    move(address, target.data_ptr(), 100)
    with pytest.raises(Fault, match="illegal address"):
        torch.cuda.synchronize()


def test_a_pinned_buffer_may_not_change_before_its_copy_has_run(stand_in):
    pinned = torch.zeros(8, device="cpu", pin_memory=True)
    pinned.to("cuda", non_blocking=True)
    pinned.numpy()[0] = 1
    with pytest.raises(Fault, match="pinned buffer"):
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    "beyond", [{"blocks": 0}, {"blocks": 1 << 31}, {"threads": 1056}, {"shared_bytes": 64 << 10}], ids=str
)
def test_a_launch_has_a_cards_limits(driver, beyond):
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        cuda.kernels_on(Card(0, 13)).launch(MOVE._replace(**beyond), 0, 0, [])


def test_a_launch_needs_its_own_context_and_stream(driver):
    first, second = (cuda.kernels_on(Card(ordinal, 13)) for ordinal in range(2))
    with pytest.raises(RuntimeError, match="INVALID_HANDLE"):
        first.launch(MOVE, driver.cards[1].new_stream().handle, 0, [])
    nothing = np.zeros(5, np.int64).ctypes.data
    (status,) = first._driver.cuLaunchKernel(first._functions["move"], 1, 1, 1, 32, 1, 1, 0, 0, nothing, 0)
    assert status.name == "CUDA_ERROR_INVALID_CONTEXT"
    first._context = second._context
    with pytest.raises(RuntimeError, match="INVALID_HANDLE"):
        first.launch(MOVE, 0, 0, [])
