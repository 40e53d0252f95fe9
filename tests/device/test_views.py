"""`Bank.on`, for torch and JAX, against the bank: through the kernels on the CPU, and on any card."""

import gc
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaybank import Bank, Mixture, make_env
from replaybank.codec.reader import Reader
from replaybank.device import opening, pages
from replaybank.device.torch_backend import TorchBackend
from replaybank.schema.tree import leaves, mapped
from tests.bank import twin
from tests.bank.actors import Actor
from tests.bank.twin import World, stack
from tests.device import cases
from tests.device.cases import Film, assert_same
from tests.device.on_cpu import CpuKernels, library
from tests.interrupts import first_runs, interrupted
from tests.play import Play

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_jax_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs JAX on a GPU")
TORCH = ["cpu", pytest.param("cuda", marks=needs_cuda)]
ALL = [
    *TORCH,
    pytest.param(jax.devices("cpu")[0], id="jax"),
    pytest.param(jax.devices()[0], id="jax gpu", marks=needs_jax_gpu),
]


def putter(device):
    if isinstance(device, str):
        return lambda array: torch.as_tensor(np.array(array), device=device)
    return lambda array: jax.device_put(np.array(array), device)


@pytest.mark.parametrize("device", TORCH)
@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("codec", ["tiles", "matches", "rice", "raw"])
def test_every_codec_in_every_layout(kernels, codec, form, device):
    assert cases.decode_round_the_ring(form, [codec], device).device_nbytes


@pytest.mark.parametrize("device", ALL)
def test_batches_that_mix_all_codecs_with_zstd_decoded_on_the_host(kernels, device):
    cases.decode_round_the_ring("planes", cases.NAMES, device, (2, 25, 9))


@pytest.mark.parametrize("device", TORCH)
@pytest.mark.parametrize("codec", ["tiles", "matches", "rice"])
def test_frames_too_large_for_shared_memory(kernels, monkeypatch, codec, device):
    monkeypatch.setattr(pages, "_RIDING_BYTES", 1000)
    monkeypatch.setattr(pages, "_PAGE_BYTES", 200_000)
    cases.decode_round_the_ring(((3, 240, 320), 1, 0, "u1"), [codec], device, (2, 3))
    assert device != "cpu" or ("decode_large" in kernels.launches and "decode" not in kernels.launches)


def test_tile_ids_that_widen_while_the_device_has_a_copy(kernels):
    rng, space = np.random.default_rng(0), spaces.Box(0, 255, (128, 128), np.uint8)
    bank = Bank(5000, space, spaces.Discrete(2))
    view, obs = bank.on("cpu"), space.sample()
    with cases.only("tiles"):
        for step in range(300):
            last, obs = obs, rng.integers(256, size=space.shape, dtype=np.uint8)
            bank.add(last, 0, 0, obs, False, False)
            if step % 20 == 0:
                assert_same(view.get([0, step]), bank.get([0, step]))


SAMPLERS = [
    lambda each: each.sample(9, n_steps=3),
    lambda each: each.sample(0),
    lambda each: each.sample_sequences(3, 5, cross_episodes=True),
    lambda each: each.sample_windows(4, obs=(1, -2, 0), action=range(3), pad="zero", keys=["a"]),
    lambda each: next(each.batches(5, prefetch=3)),
    lambda each: Mixture([each, each], [1, 2]).sample(6),
]


@pytest.mark.parametrize("route", ["kernels", "one copy", "plain"])
@pytest.mark.parametrize("device", ALL)
def test_every_sampler_draws_what_the_bank_would(request, route, device):
    if route == "kernels":
        request.getfixturevalue("kernels")
    ours = World(150, 2, "next_step", "nested", "nested", ["latent"], prioritized=True)
    view = ours.bank.on(device)
    view._lens.outlet._backend.packs |= route == "one copy" and isinstance(device, str)
    ours.play(90).bank.update_priorities(ours.bank.ids, np.arange(150))
    theirs = pickle.loads(pickle.dumps(ours.bank))
    for sample in SAMPLERS:
        found = sample(view)
        assert_same(found, sample(theirs))
        kind = torch.Tensor if isinstance(device, str) else jax.Array
        assert type(found.id) is np.ndarray and all(
            isinstance(x, kind) for x in leaves(found._replace(id=()))
        )
    part = ours.bank.view(ours.bank.episodes[:3]).on(device)
    assert_same(part.get(part.ids), theirs.get(part.ids))


def test_chunks_on_disk_and_a_pickled_view(kernels, tmp_path):
    world = World(200, 2, "next_step", directory=tmp_path)
    actor, reader = Actor(world.bank, 3, "next_step", "stack", (), 1), Bank.open(tmp_path, readonly=True)
    views = world.bank.on("cpu"), pickle.loads(pickle.dumps(reader.on("cpu")))
    for _ in range(8):
        actor.play(9).send(world.play(6).bank, world.twin)
        world.bank.flush()
        for view in views:
            assert_same(view.get(reader.ids), reader.get(reader.ids))


@pytest.fixture
def sent(monkeypatch):
    """The size of each copy to the device."""
    sizes, send = [], TorchBackend.send
    monkeypatch.setattr(
        TorchBackend, "send", lambda self, page, *rest: sizes.append(len(page)) or send(self, page, *rest)
    )
    return sizes


def test_real_play_costs_one_copy_of_what_is_new_and_one_launch(kernels, monkeypatch, sent):
    env = make_env("MsPacmanNoFrameskip-v4", 1, seed=0)
    bank = Bank(1500, env.observation_space, env.action_space, n_envs=1, autoreset="disabled")
    view, obs, sizes = bank.on("cpu"), env.reset(), []
    for step in range(4000):
        next_obs, reward, done, _ = env.step(action := np.array([step // 9 % 9]))
        bank.add(obs, action, reward, next_obs, done, done)
        obs = next_obs
        if step % 8 == 0:
            view.sample(4)
            sizes.append(view.device_nbytes / bank.nbytes)
    assert np.median(sent) < 8000 and max(sizes[100:]) < 1.5
    view.sample(4)
    del kernels.launches[:], sent[:]
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "read", None)
        patch.setattr(TorchBackend, "download", None)
        batch = view.sample(32)
    assert (kernels.launches, len(sent)) == (["decode"], 1)
    assert_same(batch, bank.get(batch.id))


def test_arrays_that_came_in_one_copy_are_independent(kernels, tmp_path):
    batch = World(99, obs="vector").play(9).bank.on("cpu").sample(4)
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    loss = (batch.obs * weight).sum()
    batch.reward.mul_(2)
    loss.backward()
    torch.save(tuple(batch), tmp_path / "batch")
    assert len(pickle.dumps(batch.reward)) < 600


def test_a_wrong_kernel_is_caught_at_its_first_use(monkeypatch):
    for change, work in [
        (
            ("tile + y % 4 * 4", "tile + y % 2 * 4"),
            lambda: cases.decode_round_the_ring("planes", ["tiles"], "cpu"),
        ),
        (
            ("byte -= stored_byte", "byte += stored_byte"),
            lambda: cases.encode_round_the_ring("planes", "cpu", putter("cpu")),
        ),
    ]:
        wrong = CpuKernels(library("-O0", change=change))
        monkeypatch.setattr(opening, "kernels_for", lambda card, wrong=wrong: wrong)
        with pytest.raises(RuntimeError, match="wrongly on"):
            work()


def test_running_out_of_memory_or_an_interrupt_loses_nothing(kernels, monkeypatch):
    film, put = Film("grey stack"), putter("cpu")
    bank, expected = film.bank(40), film.bank(40)
    view = bank.on("cpu")

    def step(line=None):
        expected.add(*(arguments := film.step()))
        if line is None or (
            interrupted(lambda: view.add(*map(put, arguments)), line) and bank.ids[-1] < expected.ids[-1]
        ):
            view.add(*map(put, arguments))

    for _ in range(9):
        step()
    for line in first_runs(lambda: view.sample(2), "device"):
        step()
        interrupted(lambda: view.sample(2), line)
        assert_same(view.get(bank.ids[-3:]), expected.get(bank.ids[-3:]))
    for line in range(0, 700, 7):
        step(line)
    with monkeypatch.context() as patch:
        patch.setattr(TorchBackend, "send", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        with pytest.raises(MemoryError, match="Nothing is lost"):
            view.sample(2)
        with pytest.raises(MemoryError, match="it was not stored"):
            view.add(*map(put, Film("grey stack").step()))
    step()
    assert_same(view.get(bank.ids, n_steps=2), expected.get(expected.ids, n_steps=2))


def test_the_copy_goes_with_the_frames(kernels):
    film = Film("planes")
    bank, sizes = film.bank(100), []
    view = bank.on("cpu")
    for _ in range(600):
        bank.add(*film.step())
        view.sample(1)
        sizes.append(view.device_nbytes)
    gc.collect()
    assert max(sizes[400:]) < 1.5 * max(sizes[100:200])


@pytest.mark.parametrize("device", TORCH)
@pytest.mark.parametrize(
    "form", [*cases.FORMS, ((3, 150, 160), 1, 0, "u1"), ((1, 16, 16), 4, 0, "u1")], ids=str
)
def test_frames_are_compressed_on_the_device(kernels, form, device):
    bank, view = cases.encode_round_the_ring(form, device, putter(device))
    loaded = pickle.loads(pickle.dumps(bank))
    assert_same(view.get(bank.ids), loaded.get(bank.ids))
    if device == "cpu":  # frames under 512 bytes go to the host, once the stack has shown their size
        assert (sum("encode" in name for name in kernels.launches) < 5) == (form == ((1, 16, 16), 4, 0, "u1"))


@pytest.mark.parametrize("device", ALL)
@pytest.mark.parametrize("mode", ["next_step", "same_step", "no_final_obs"])
def test_every_mode_with_only_codes_crossing(kernels, monkeypatch, mode, device):
    world, put = World(400, 3, mode, "nested"), putter(device)
    view, rng = world.bank.on(device), np.random.default_rng(0)

    def step(envs=None):
        (*arguments, info), _, real = world.step(envs)
        world.record(real)
        final = stack(world.space, [world.look(0) if each is None else each for each in info["final_obs"]])
        return tuple(arguments), final

    for turn in range(25):
        if turn == 5:
            monkeypatch.setattr("replaybank.device.encoding.Encoder.download", None)
        envs = rng.permutation(3)[: 3 - turn % 2]
        arguments, final = mapped(put, step(envs))
        view.add(*arguments, {"final_observation": final}, env_ids=envs)
    arguments, final = mapped(lambda *each: put(np.stack(each)), *(step() for _ in range(6)))
    view.extend(*arguments, **{"final_obs": final} if mode == "same_step" else {})
    monkeypatch.undo()
    for _ in range(3):  # the host and the device in turn
        arguments, final = mapped(put, step())
        view.add(*arguments, {"final_obs": final})
        world.play(2)
    twin.assert_holds(world.bank, world.twin)
    twin.assert_episodes(world.bank, world.twin.episodes())


def test_a_stacks_frames_are_encoded_once_and_a_float_off_the_scale_keeps_its_bits(kernels):
    film = Film("scaled")
    bank, expected = film.bank(999), film.bank(999)
    view = bank.on("cpu")
    for turn in range(60):
        step = film.step()
        step[3][0, 0, 0, 0] += 1e-3 * (turn == 59)
        expected.add(*step)
        view.add(*map(torch.as_tensor, step))
        if turn == 58:
            assert (
                sum(track.log.counts.sum() for each in bank._ring.stores[0].segments for track in each.tracks)
                < 170
            )
    assert_same(bank.get(bank.ids), expected.get(bank.ids))


def test_what_cannot_work_is_named(monkeypatch):
    bank = World(99).play(50).bank
    with pytest.raises(ValueError, match="Cannot use the device 'cuda:99'"):
        bank.on("cuda:99")
    with pytest.raises(ValueError, match="different devices"):
        Mixture([bank, bank.on("cpu")], [1, 1])
    with pytest.raises(ValueError, match="cannot be added to"):
        bank.view(len).on("cpu").add(*[0] * 6)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(ModuleNotFoundError, match=r"replaybank\[gpu\]"):
        opening.kernels_for(0)


def test_jax_needs_no_torch():
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import jax
        from tests.device import cases
        cases.opening.kernels_for = lambda card, kernels=cases.CpuKernels(): kernels
        bank, view = cases.encode_round_the_ring("planes", jax.devices("cpu")[0], jax.numpy.asarray, 4)
        cases.assert_same(view.get(bank.ids), bank.get(bank.ids))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_bank_that_is_decoded_on_a_device_stops_choosing_zstd(kernels):
    play, codecs = Play((3, 120, 160), depth=1, kind="palette"), []
    bank = Bank(200, play.space, play.action_space, seed=0)
    for _ in range(2):
        for _ in range(70):
            obs, next_obs, *_ = play.step()
            bank.add(obs[0], 0, 0, next_obs[0], False, False)
        codecs.append(bank._ring.stores[0].segments[-1].tracks[0].log.NAME)
        view = bank.on("cpu")
    assert codecs[0] == "zstd" != codecs[1]
    assert_same(view.get(bank.ids), bank.get(bank.ids))
