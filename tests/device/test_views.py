"""`Bank.on`, for torch and JAX, against the bank: on the CPU, and on a card or its stand-in."""

import gc
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaybank import Bank, Mixture, _core, make_env
from replaybank.device import opening, pages
from replaybank.device.backend import Card
from replaybank.device.torch_backend import TorchBackend
from replaybank.schema.tree import leaves, mapped
from tests.bank import twin
from tests.bank.actors import Actor, whole_episode
from tests.bank.twin import World, stack
from tests.device import cases
from tests.device.cases import Film, assert_same, putter
from tests.interrupts import first_runs, interrupted
from tests.play import Play

on_cards = pytest.mark.parametrize("device", ["cuda", "jax_gpu"], indirect=True)
on_all = pytest.mark.parametrize("device", ["cpu", "cuda", "jax_cpu", "jax_gpu"], indirect=True)


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("codec", ["tiles", "matches", "rice", "raw"])
def test_every_codec_in_every_layout(cuda, codec, form):
    assert cases.decode_round_the_ring(form, [codec], cuda).device_nbytes


@on_cards
def test_batches_that_mix_all_codecs_with_zstd_decoded_on_the_host(device):
    cases.decode_round_the_ring("planes", cases.NAMES, device, (2, 25, 9))


@pytest.mark.parametrize("codec", ["tiles", "matches", "rice"])
def test_frames_too_large_for_shared_memory(cuda, launches, monkeypatch, codec):
    monkeypatch.setattr(pages, "_RIDING_BYTES", 1000)
    monkeypatch.setattr(pages, "_PAGE_BYTES", 200_000)
    cases.decode_round_the_ring(((3, 240, 320), 1, 0, "u1"), [codec], cuda, (2, 3))
    assert "decode_large" in launches and "decode" not in launches


def test_tile_ids_that_widen_while_the_device_has_a_copy(cuda):
    rng, space = np.random.default_rng(0), spaces.Box(0, 255, (128, 128), np.uint8)
    bank = Bank(5000, space, spaces.Discrete(2))
    view, obs = bank.on(cuda), space.sample()
    with cases.only("tiles"):
        for step in range(300):
            last, obs = obs, rng.integers(256, size=space.shape, dtype=np.uint8)
            bank.add(last, 0, 0, obs, False, False)
            if step % 20 == 0:
                assert_same(view.get([0, step]), bank.get([0, step]))


@pytest.fixture
def x64():
    """For every thread, since batches are prefetched."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


SAMPLERS = [
    lambda each: each.sample(9, n_steps=3),
    lambda each: each.sample(0),
    lambda each: each.sample_sequences(3, 5, cross_episodes=True),
    lambda each: each.sample_windows(4, obs=(1, -2, 0), action=range(3), pad="zero", keys=["a"]),
    lambda each: next(each.batches(5, prefetch=3)),
    lambda each: Mixture([each, each], [1, 2]).sample(6),
]


@on_all
def test_every_sampler_draws_what_the_bank_would(device, x64):
    ours = World(150, 2, "next_step", "nested", "nested", ["latent"], prioritized=True)
    view = ours.bank.on(device)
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


def test_chunks_on_disk_and_a_pickled_view(cuda, tmp_path):
    world = World(200, 2, "next_step", directory=tmp_path)
    actor, reader = Actor(world.bank, 3, "next_step", "stack", (), 1), Bank.open(tmp_path, readonly=True)
    views = world.bank.on(cuda), pickle.loads(pickle.dumps(reader.on(cuda)))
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


def test_real_play_costs_one_copy_of_what_is_new_and_two_launches(cuda, launches, monkeypatch, sent):
    env = make_env("MsPacmanNoFrameskip-v4", 1, seed=0)
    bank = Bank(1500, env.observation_space, env.action_space, n_envs=1, autoreset="disabled")
    view, obs, sizes = bank.on(cuda), env.reset(), []
    for step in range(4000):
        next_obs, reward, done, _ = env.step(action := np.array([step // 9 % 9]))
        bank.add(obs, action, reward, next_obs, done, done)
        obs = next_obs
        if step % 8 == 0:
            view.sample(4)
            sizes.append(view.device_nbytes / bank.nbytes)
    assert np.median(sent) < 8000 and max(sizes[100:]) < 1.5
    view.sample(4)
    del launches[:], sent[:]
    with monkeypatch.context() as patch:
        patch.setattr(_core.Reader, "read", None)
        patch.setattr(TorchBackend, "download", None)
        batch = view.sample(32)
    assert (launches, len(sent)) == (["move", "decode"], 1)
    assert_same(batch, bank.get(batch.id))


def test_arrays_that_came_in_one_copy_are_independent(cuda, tmp_path):
    batch = World(99, obs="vector").play(9).bank.on(cuda).sample(4)
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True).to(cuda)
    loss = (batch.obs * weight).sum()
    batch.reward.mul_(2)
    loss.backward()
    torch.save(tuple(batch), tmp_path / "batch")
    assert len(pickle.dumps(batch.reward)) < 600


def test_a_wrong_kernel_is_caught_at_its_first_use(stand_in):
    from tests.device.stand_in.hardware import checked_kernels

    stand_in.cards[0].kernels = checked_kernels(("tile + y % 4 * 4", "tile + y % 2 * 4"))
    with pytest.raises(RuntimeError, match="wrongly on"):
        cases.decode_round_the_ring("planes", ["tiles"], "cuda")
    stand_in.cards[0].kernels = checked_kernels(("byte -= stored_byte", "byte += stored_byte"))
    with pytest.raises(RuntimeError, match="wrongly on"):
        cases.encode_round_the_ring("planes", "cuda", putter("cuda"))


def test_running_out_of_memory_or_an_interrupt_loses_nothing(cuda, monkeypatch):
    film, put = Film("grey stack"), putter(cuda)
    bank, expected = film.bank(40), film.bank(40)
    view = bank.on(cuda)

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


def test_the_copy_goes_with_the_frames(cuda):
    film = Film("planes")
    bank, sizes = film.bank(100), []
    view = bank.on(cuda)
    for _ in range(600):
        bank.add(*film.step())
        view.sample(1)
        sizes.append(view.device_nbytes)
    gc.collect()
    assert max(sizes[400:]) < 1.5 * max(sizes[100:200])


@pytest.mark.parametrize(
    "form", [*cases.FORMS, ((3, 150, 160), 1, 0, "u1"), ((1, 16, 16), 4, 0, "u1")], ids=str
)
def test_frames_are_compressed_on_the_device(cuda, launches, form):
    bank, view = cases.encode_round_the_ring(form, cuda, putter(cuda))
    loaded = pickle.loads(pickle.dumps(bank))
    assert_same(view.get(bank.ids), loaded.get(bank.ids))
    # Frames under 512 bytes go to the host, once the stack has shown their size.
    assert (sum("encode" in name for name in launches) < 5) == (form == ((1, 16, 16), 4, 0, "u1"))


@on_cards
@pytest.mark.parametrize("mode", ["next_step", "same_step", "no_final_obs"])
def test_every_mode_with_only_codes_crossing(monkeypatch, mode, device):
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


def test_a_stacks_frames_are_encoded_once_and_a_float_off_the_scale_keeps_its_bits(cuda):
    film = Film("scaled")
    bank, expected = film.bank(999), film.bank(999)
    view = bank.on(cuda)
    for turn in range(60):
        step = film.step()
        step[3][0, 0, 0, 0] += 1e-3 * (turn == 59)
        expected.add(*step)
        view.add(*map(putter(cuda), step))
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
        opening.kernels_for(Card(0, 13))


def test_jax_needs_no_torch(driver):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import jax
        from tests.device import cases
        from tests.device.stand_in import machine
        with machine.cards() as driver, machine.for_jax(driver) as device:
            bank, view = cases.encode_round_the_ring("planes", device, jax.numpy.asarray, 4)
            cases.assert_same(view.get(bank.ids), bank.get(bank.ids))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_bank_that_is_decoded_on_a_device_stops_choosing_zstd(cuda):
    play, codecs = Play((3, 120, 160), depth=1, kind="palette"), []
    bank = Bank(200, play.space, play.action_space, seed=0)
    for _ in range(2):
        for _ in range(70):
            obs, next_obs, *_ = play.step()
            bank.add(obs[0], 0, 0, next_obs[0], False, False)
        codecs.append(bank._ring.stores[0].segments[-1].tracks[0].log.NAME)
        view = bank.on(cuda)
    assert codecs[0] == "zstd" != codecs[1]
    assert_same(view.get(bank.ids), bank.get(bank.ids))


@on_all
def test_keys_new_fields_and_episodes_with_no_final_observation(device):
    world = World(60, obs="nested").play(20)
    bank = world.bank
    view = bank.on(device)
    for terminated in (False, True):
        arguments, options, _ = whole_episode(world, 4, None, terminated, has_final_obs=False)
        bank.add_episode(*arguments, **options)
    bank.add_field("label", spaces.Discrete(3), fill=2)
    ids = bank.ids
    for keys in (None, ["a"], ["b"]):
        assert_same(view.get(ids, n_steps=3, keys=keys), bank.get(ids, n_steps=3, keys=keys))
    for obs in ({"a": (-1, 1), "b": range(3)}, {"b": (0,)}):
        assert_same(view.get_windows(ids, obs=obs, pad="zero"), bank.get_windows(ids, obs=obs, pad="zero"))
    assert set(view.view(ids=[22, 23, 27]).sample(50).id) == {22, 27}
