import jax
import pytest


@pytest.fixture
def device(request):
    """A test's parameter, which is "cpu", "jax_cpu", or the name of a fixture that gives a card."""
    if request.param == "cpu":
        return "cpu"
    if request.param == "jax_cpu":
        return jax.devices("cpu")[0]
    return request.getfixturevalue(request.param)
