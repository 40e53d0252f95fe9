"""Views on JAX's devices: tracing, layouts, 64-bit values and waiting."""

import os
import pickle
import subprocess
import sys
from copy import deepcopy

import jax
import numpy as np
import pytest
from gymnasium import spaces
from jax.experimental import io_callback
from jax.experimental.layout import Format, Layout

from replaybank import Bank, CompressedReplayBuffer
from replaybank.device.cuda import CudaKernels
from replaybank.device.jax_backend import JaxBackend
from tests.device.cases import Film, assert_same, filled, only, putter

on_both = pytest.mark.parametrize("device", ["jax_cpu", "jax_gpu"], indirect=True)
TRACERS = {
    "jit": lambda call: jax.jit(call)(),
    "scan": lambda call: jax.lax.scan(lambda carry, _: (carry, call()), 0, length=3),
}


@on_both
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_view_is_refused_while_jax_traces_and_works_afterwards(device, trace):
    bank, twin = filled(), filled()
    view = bank.on(device)
    step = list(map(putter(device), Film("planes").step()))
    for call in (
        lambda: view.sample(4).obs,
        lambda: view.sample_sequences(2, 2).obs,
        lambda: view.sample_windows(2).obs,
        lambda: view.get([0]).obs,
        lambda: next(view.batches(4)).obs,
        lambda: view.add(*step),
        lambda: bank.on(device).device_nbytes,
    ):
        with pytest.raises(RuntimeError, match=r"jax\.jit"):
            trace(call)
    assert_same(view.sample(9), twin.sample(9))


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_so_is_drawing_on_the_host(trace):
    bank, twin = filled(), filled()
    for call in (
        lambda: bank.sample(4).obs,
        lambda: bank.sample_sequences(2, 2).obs,
        lambda: bank.sample_windows(2).obs,
        lambda: next(bank.batches(4)).obs,
        lambda: jax.grad(lambda scale: scale * bank.sample(4).reward[0])(1.0),
    ):
        with pytest.raises(RuntimeError, match=r"jax\.jit"):
            trace(call)
    assert_same(bank.sample(9), twin.sample(9))


def test_a_callback_draws_anew_in_each_run():
    bank, twin = filled(), filled()
    form = jax.ShapeDtypeStruct((4,), np.float32)
    draw = jax.jit(lambda: io_callback(lambda: bank.sample(4).reward, form, ordered=True))
    for _ in range(3):
        assert_same([draw()], [twin.sample(4).reward])


def test_drawing_on_the_host_starts_none_of_jaxs_back_ends():
    """One would take most of a card's memory. This one does not exist, so starting it would raise."""
    code = "import jax; from tests.device.cases import filled; filled().sample(2)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "absent"}, check=True)


@on_both
def test_a_gradient_that_is_not_compiled_may_sample(device):
    view = filled().on(device)
    gradient = jax.grad(lambda scale: scale * view.sample(4).reward[0])(1.0)
    assert gradient == filled().sample(4).reward[0]


@on_both
def test_arrays_in_any_layout_are_stored_with_their_values(device):
    film = Film("planes")
    bank, expected = film.bank(40), film.bank(40)
    view = bank.on(device)
    transposed = Format(Layout((0, 2, 3, 1)), jax.sharding.SingleDeviceSharding(device))
    for _ in range(9):
        step = film.step()
        expected.add(*step)
        view.add(*(jax.device_put(putter(device)(x), transposed) if x.ndim == 4 else x for x in step))
    assert_same(bank.get(bank.ids), expected.get(expected.ids))


def holding(value, dtype, place):
    """A bank with this value in one place, and zeros elsewhere."""
    shapes = {"image": (24, 24), "vector": (2,), "action": (2,), "field": (2,)}
    boxes = {name: spaces.Box(0, 1, shape, dtype) for name, shape in shapes.items()}
    values = {name: np.full(shape, value * (name == place), dtype) for name, shape in shapes.items()}
    observation = spaces.Dict(image=boxes["image"], vector=boxes["vector"])
    bank = Bank(9, observation, boxes["action"], fields={"field": boxes["field"]})
    obs = {name: values[name] for name in observation}
    bank.add(obs, values["action"], 0, deepcopy(obs), False, False, field=values["field"])
    return bank


@on_both
@pytest.mark.parametrize("place", ["image", "vector", "action", "field"])
@pytest.mark.parametrize(
    ("dtype", "fits", "does_not"),
    [(np.int64, -(2**31), 2**31), (np.uint64, 2**32 - 1, 2**32), (np.float64, 0.5, 0.1)],
)
def test_64_bit_values_are_the_same_or_refused(device, place, dtype, fits, does_not):
    bank = holding(fits, dtype, place)
    assert_same(bank.on(device).get([0]), bank.get([0]))
    bank = holding(does_not, dtype, place)
    view = bank.on(device)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        view.get([0])
    with jax.enable_x64():
        assert_same(view.get([0]), bank.get([0]))


def test_sampling_does_not_wait_for_the_card(driver, jax_gpu):
    film = Film("planes")
    bank = film.bank(400)
    view = bank.on(jax_gpu)
    batches = []
    with only("rice"):
        for turn in range(6):
            for _ in range(40):
                bank.add(*film.step())
            batches.append((view.get(bank.ids[-4:]), bank.get(bank.ids[-4:])))
            if turn == 1:  # the first batch of a codec and layout is compared with the host's
                driver.waits = 0
                held = view.device_nbytes
    assert driver.waits == 0 and view.device_nbytes > held
    for found, expected in batches:
        assert_same(found, expected)


@on_both
def test_a_view_can_be_pickled(device):
    bank = filled()
    batch = pickle.loads(pickle.dumps(bank.on(device))).get(bank.ids)
    assert batch.obs.devices() == {device}
    assert_same(batch, bank.get(bank.ids))


def test_a_pickled_view_opens_where_its_device_is_absent():
    bank = filled()
    data = pickle.dumps(bank.on(jax.devices("cpu")[0])).replace(b"\x03cpu", b"\x03tpu")
    with pytest.warns(UserWarning, match="kept on tpu:0"):
        assert_same(pickle.loads(data).get(bank.ids), bank.get(bank.ids))


def test_what_is_not_one_device_is_named():
    devices = jax.devices("cpu")[:1]
    mesh = jax.sharding.Mesh(devices, "batch")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    for given in (sharding, mesh, devices):
        with pytest.raises(ValueError, match=rf"a {type(given).__name__}\b.* one jax\.Device.*device_put"):
            filled().on(given)
    with pytest.raises(ValueError, match="Cannot use the device CpuDevice"):
        CompressedReplayBuffer(9, spaces.Discrete(2), spaces.Discrete(2), storage_device=devices[0])


@on_both
def test_a_full_device_raises_memory_error(device, monkeypatch):
    bank = filled()
    view = bank.on(device)
    with monkeypatch.context() as patch:
        patch.setattr(JaxBackend, "put", lambda *_: jax.numpy.empty(1 << 50, "u1").block_until_ready())
        with pytest.raises(MemoryError, match="Nothing is lost"):
            view.sample(2)
    assert_same(view.get(bank.ids), bank.get(bank.ids))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_view_works_after_a_launch_has_failed(jax_gpu, monkeypatch, failure):
    """The launch is in a callback, whose error JAX may keep in the results and all that depends on them."""
    film = Film("planes")
    bank = filled()
    view = bank.on(jax_gpu)
    view.get(bank.ids)
    for _ in range(3):
        bank.add(*film.step())

    def fail(*_):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(CudaKernels, "launch", fail)
        with pytest.raises((failure, jax.errors.JaxRuntimeError)):
            jax.block_until_ready(view.get(bank.ids).obs)
    assert_same(view.get(bank.ids), bank.get(bank.ids))
