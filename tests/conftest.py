import multiprocessing
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from replaybank.device.cuda import CudaKernels

# The networks here are tiny, and the test workers share the cores.
torch.set_num_threads(1)

# Keep the platform's default. Importing TorchRL would change it to "spawn" for all the other tests.
multiprocessing.set_start_method(multiprocessing.get_start_method(), force=True)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """`replaybank train` keeps notes there, which must not reach the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def driver():
    """The stand-in for NVIDIA's driver. A test that looks into it is skipped beside a real one."""
    if sys.platform != "linux":
        pytest.skip("the stand-in for NVIDIA's driver needs Linux")
    from tests.device.stand_in import machine

    with machine.cards() as driver:
        yield driver


@pytest.fixture
def stand_in(driver):
    """The `driver`, with torch on its cards."""
    from tests.device.stand_in import machine

    with machine.for_torch(driver):
        yield driver


@pytest.fixture
def cuda(request):
    """torch's name for a card: a real one if there is one, and else the stand-in's."""
    if not torch.cuda.is_available():
        request.getfixturevalue("stand_in")
    return "cuda"


@pytest.fixture
def jax_gpu(request):
    """The same for JAX."""
    import jax

    if jax.default_backend() == "gpu":
        yield jax.devices()[0]
        return
    driver = request.getfixturevalue("driver")
    from tests.device.stand_in import machine

    with machine.for_jax(driver) as device:
        yield device


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel that is launched."""
    names = []
    launch = CudaKernels.launch

    def noted(kernels, what, *others):
        names.append(what.kernel)
        launch(kernels, what, *others)

    monkeypatch.setattr(CudaKernels, "launch", noted)
    return names
