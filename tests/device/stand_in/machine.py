"""Putting the stand-in in place for one test."""

import hashlib
import inspect
from contextlib import contextmanager
from functools import cache, partial

import pytest

from replaybank.device import cuda, nvrtc
from tests.device import on_cpu
from tests.device.stand_in import driver


def _compiled_once(compiled, *target):
    """NVRTC takes seconds, so its cubins are kept beside the CPU's builds."""
    digest = hashlib.sha256(repr((inspect.getsource(nvrtc), nvrtc.source(), target)).encode()).hexdigest()
    path = on_cpu.kept(f"{digest[:16]}.cubin", lambda path: path.write_bytes(compiled(*target)))
    return path.read_bytes()


@contextmanager
def cards():
    """Gives a new `Driver`. At the end, all the work that is still queued runs, and may fail the test."""
    if not driver.load():
        pytest.skip("NVIDIA's own driver is loaded")
    machine = driver.Driver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "compiled", partial(_compiled_once, nvrtc.compiled))
        patch.setattr(cuda, "kernels_on", cache(cuda.CudaKernels))
        yield machine
        for card in machine.cards:
            card.finish()
    assert not machine.bugs


@contextmanager
def for_torch(machine):
    import torch

    from tests.device.stand_in.torch_side import TorchSide

    side = TorchSide(machine)
    with pytest.MonkeyPatch.context() as patch, side:
        patch.setattr(torch.version, "cuda", "13.0")
        for name, replacement in side.replacements().items():
            patch.setattr(torch.cuda, name, replacement)
        yield


@contextmanager
def for_jax(machine):
    """Gives the device that is now a card."""
    import jax

    from tests.device.stand_in import jax_side

    with pytest.MonkeyPatch.context() as patch:
        jax_side.install(machine, patch)
        yield jax.devices("cpu")[0]
        jax.block_until_ready(jax.live_arrays())
