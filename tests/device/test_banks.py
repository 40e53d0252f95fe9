"""What a bank does, through its view on a device: resets, growth, its discount, true actions and resuming."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC

from replaybank import Bank, CompressedReplayBuffer, Mixture
from tests.device.cases import Film, assert_same, filled, putter

on_all = pytest.mark.parametrize("device", ["cpu", "cuda", "jax_cpu", "jax_gpu"], indirect=True)
on_cards = pytest.mark.parametrize("device", ["cuda", "jax_gpu"], indirect=True)


def assert_same_banks(found, expected):
    assert_same(found.get(found.ids, n_steps=3), expected.get(expected.ids, n_steps=3))
    assert list(map(len, found.episodes)) == list(map(len, expected.episodes))


@on_all
@pytest.mark.parametrize("mode", ["disabled", "next_step"])
def test_end_episode_parts_episodes_that_look_like_one(device, mode):
    """Every observation is the same, so only the call tells where an episode ends."""
    film = Film("planes")
    obs, action, reward, *_ = film.step()
    going_on = np.zeros(2, bool)
    bank = Bank(99, film.space, spaces.Discrete(2), n_envs=2, autoreset=mode)
    view = bank.on(device)
    for steps, env_ids in [(3, [1]), (2, None), (4, None)]:
        for _ in range(steps):
            view.add(*map(putter(device), (obs, action, reward, obs, going_on, going_on)))
        view.end_episode(env_ids and putter(device)(env_ids))
    assert [len(episode) for episode in view.episodes] == [5, 3, 2, 4, 4]
    batch = view.get(bank.ids)
    assert_same(batch, bank.get(bank.ids))
    assert np.flatnonzero(batch.truncated.tolist()).tolist() == [5, 8, 9, 16, 17]
    with pytest.raises(ValueError, match="cannot be added to"):
        bank.view(bank.episodes[:1]).on(device).end_episode()


@on_cards
def test_end_episode_between_steps_that_are_compressed_on_the_card(device, launches):
    film = Film("grey stack", n_envs=3)
    bank, expected = film.bank(90), film.bank(90)
    view = bank.on(device)
    for turn in range(40):
        step = film.step()
        expected.add(*step)
        view.add(*map(putter(device), step))
        if turn % 4 == 3:
            expected.end_episode([turn % 3])
            view.end_episode([turn % 3])
    assert_same_banks(view, expected)
    assert launches.count("encode") > 30


@on_cards
@pytest.mark.parametrize("adds_there", [False, True])
def test_a_bank_with_no_capacity_grows_under_its_view(device, launches, adds_there):
    film = Film("planes", n_envs=32)
    bank, expected = film.bank(None), film.bank(9999)
    view = bank.on(device)
    sizes = set()
    for turn in range(70):
        step = film.step()
        expected.add(*step)
        if adds_there:
            view.add(*map(putter(device), step))
        else:
            bank.add(*step)
        sizes.add(bank._ring.schema.capacity)
        if turn % 6 == 0:
            ids = np.linspace(0, len(bank) - 1, 20, dtype=int)
            assert_same(view.get(ids, n_steps=2), expected.get(ids, n_steps=2))
    assert len(sizes) > 2 and len(view) == 70 * 32
    assert (launches.count("encode") > 60) == adds_there
    assert_same_banks(view, expected)
    assert_same(view.sample_sequences(3, 4), expected.sample_sequences(3, 4))


@on_all
def test_a_view_has_its_banks_gamma(device):
    film = Film("planes")
    bank = film.bank(40, gamma=0.5)
    view = bank.on(device)
    for _ in range(12):
        bank.add(*film.step())
    assert max(view.sample(30).discount.tolist()) == 0.5
    bank.gamma = 0.25
    assert view.gamma == max(view.sample(30).discount.tolist()) == 0.25
    assert_same(view.get(bank.ids, n_steps=3), filled().get(bank.ids, n_steps=3, gamma=0.25))


class Taken(gym.Wrapper):
    """Notes each action that the environment takes."""

    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def step(self, action):
        self.actions.append(np.array(action))
        return super().step(action)


@on_all
def test_a_view_of_an_sb3_buffer_gives_the_actions_that_the_environment_took(device):
    env = Taken(gym.make("Pendulum-v1"))
    options = {"buffer_size": 99, "replay_buffer_class": CompressedReplayBuffer, "device": "cpu", "seed": 0}
    bank = SAC("MlpPolicy", env, **options).learn(40).replay_buffer.bank
    taken = np.array(env.actions)
    view = bank.on(device)
    assert np.abs(taken).max() > 1.5
    assert_same([view.get(bank.ids).action], [taken])
    windows = view.sample_windows(8)
    assert_same([windows.action[:, 0]], [taken[windows.id]])
    sequences = view.sample_sequences(4, 3)
    assert_same([sequences.action], [taken[sequences.id] * (sequences.id >= 0)[..., None] + 0])


@on_all
@pytest.mark.parametrize("form", ["planes", "two-byte pixels"])
def test_a_mixture_of_views_gives_the_rows_of_the_banks_mixture(device, form):
    def mixture(place):
        return Mixture([place(filled(form, seed)) for seed in range(2)], [1, 2])

    found, expected = mixture(lambda bank: bank.on(device)), mixture(lambda bank: bank)
    batch = found.sample(10)
    assert_same(batch, expected.sample(10))
    assert str(batch.obs.dtype).endswith(Film(form).dtype.name)
    assert_same(found.sample_sequences(5, 3), expected.sample_sequences(5, 3))


@on_all
@pytest.mark.parametrize("form", ["planes", "two-byte pixels"])
def test_prefetched_batches_come_first_after_a_load(device, form, tmp_path):
    bank = filled(form)
    batches = bank.on(device).batches(5, prefetch=2)
    expected = filled(form).batches(5, prefetch=2)
    assert_same(next(batches), next(expected))
    bank.save(tmp_path / "bank")
    resumed = Bank.load(tmp_path / "bank").on(device).batches(5, prefetch=2)
    for _ in range(4):
        batch = next(resumed)
        assert_same(batch, next(expected))
        never_stopped = next(batches)
        assert (batch.obs.device, batch.obs.dtype) == (never_stopped.obs.device, never_stopped.obs.dtype)


@on_all
def test_a_big_endian_space_keeps_its_values(device):
    space = spaces.Box(0, 9999, (24, 24), np.dtype(">u2"))
    frames = np.arange(3 * 24 * 24).reshape(3, 24, 24).astype(">u2")
    bank = Bank(9, space, spaces.Discrete(2))
    view = bank.on(device)
    bank.add(frames[0], 0, 0, frames[1], False, False)
    view.add(
        putter(device)(frames[1].astype("u2")), 0, 0, putter(device)(frames[2].astype("u2")), False, False
    )
    assert view.get([0, 1]).next_obs.tolist() == frames[1:].tolist()


def test_a_simulator_that_reuses_its_tensor_on_the_card(cuda):
    film = Film("planes")
    bank, expected = film.bank(40), film.bank(40)
    view = bank.on(cuda)
    put = putter(cuda)
    last, action, reward, *_ = film.step()
    going_on = np.zeros(2, bool)
    tensor = put(last)
    for turn in range(6):
        new = film.step()[3]
        obs = tensor if turn else tensor.clone()
        tensor.copy_(put(new))
        view.add(obs, action, reward, tensor, going_on, going_on)
        expected.add(last, action, reward, new, going_on, going_on)
        last = new
    assert_same_banks(view, expected)
