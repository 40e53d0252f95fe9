import multiprocessing

import pytest
import torch
from hypothesis import HealthCheck, settings

from replaybank.device import opening
from replaybank.storage import compiling

# The networks here are tiny, and the test workers share the cores.
torch.set_num_threads(1)

# Keep the platform's default. Importing TorchRL would change it to "spawn" for all the other tests.
multiprocessing.set_start_method(multiprocessing.get_start_method(), force=True)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """With a cold cache, the first tests would have helper processes beside them, and choose codecs later."""
    for job in compiling.JOBS.values():
        job()


@pytest.fixture
def kernels(monkeypatch):
    """Make the CPU a device on which the kernels run. A real card keeps its own."""
    from tests.device.on_cpu import CpuKernels

    built, real = CpuKernels(), opening.kernels_for
    monkeypatch.setattr(opening, "kernels_for", lambda card: built if card is None else real(card))
    return built
