"""Inputs at the edge of what a bank takes: each gives the right value, or an error that names its cause."""

import pickle
import sys
import threading
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces

from replaybank import Bank, CompressedReplayBuffer, CompressedRolloutBuffer, Mixture, RecordBuffer
from tests.bank import numbered, twin
from tests.bank.twin import World

TWO = spaces.Discrete(2)


def test_pickles_are_whole_beside_a_thread_that_adds():
    bank, stop, picture = numbered.add(numbered.new(None, 50), 1), threading.Event(), numbered.picture
    buffer = CompressedReplayBuffer(50, bank.observation_space, TWO)
    rollout = CompressedRolloutBuffer(50, bank.observation_space, TWO)
    record, zero = RecordBuffer((24, 24), 1, 50), torch.zeros(1)

    def add():
        for n in range(10**7):
            numbered.add(bank, 1)
            buffer.add(picture([n]), picture([n + 1]), np.zeros(1), [n], [0], [{}])
            record.add(picture(n)[..., None], n, 0)
            if rollout.full:
                rollout.reset()
            rollout.add(picture([n]), np.zeros(1), [n], [0], zero, zero)
            if stop.is_set():
                return

    interval, thread = sys.getswitchinterval(), threading.Thread(target=add)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(40):
            banked, replay, rolled, recorded = pickle.loads(pickle.dumps((bank, buffer, rollout, record)))
            numbered.check_bank(banked)
            for held, obs, rewards in [
                (replay.size(), replay.observations, replay.rewards),
                (rolled.pos, rolled.observations, rolled.rewards),
                (len(recorded), recorded.frames, recorded.rewards[:, None]),
            ]:
                assert (obs[:held] == picture(rewards[:held].astype(int))).all()
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_weights_are_scaled_within_the_batch():
    bank = World(4, prioritized=True, end=0).play(4).bank
    bank.update_priorities(bank.ids, [0, 1, 4, 4])
    assert bank.sample(64, normalize="buffer").weight.max() < 0.002
    mixture = Mixture([bank, bank], [1, 1])
    for steps in (
        bank.sample(64),
        bank.sample_sequences(64, 1),
        bank.sample_windows(64),
        next(bank.batches(64)),
        mixture.sample(64),
        mixture.sample_sequences(64, 1),
    ):
        is_rarest = steps.obs.reshape(64, 3, -1)[:, 2, 2] == 1  # the number in its newest frame
        np.testing.assert_allclose(steps.weight, np.where(is_rarest, 1, 4 ** (-0.6 * 0.4)), 1e-6)
    with pytest.raises(ValueError, match='"buffer" or "batch"'):
        bank.sample(1, normalize=True)


def test_an_episode_pickles_alone_and_is_read_only():
    world = World(3000, 2, "next_step", "nested", fields=["latent"]).play(1500)
    episodes, size = world.bank.episodes, len(pickle.dumps(world.bank))
    episode = episodes[7]
    assert len(pickle.dumps(episode)) < len(pickle.dumps(episodes[:5])) < size / 20
    for copy in (pickle.loads(pickle.dumps(each))[7] for each in (episodes[:9], episodes)):
        assert twin.same((copy.obs[:], copy.id, copy.fields), (episode.obs[:], episode.id, episode.fields))
    assert twin.same(pickle.loads(pickle.dumps(episode.obs["a"]))[1], episode.obs["a"][1])
    for array in (episode.reward, episode.action, episode.id, episode.fields["latent"]):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 7


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_observation_of_a_long_episode_takes_no_work_for_the_others():
    bank = Bank(20_000, spaces.Discrete(1 << 20), TWO)
    for n in range(20_000):
        bank.add(n, 0, 0, n + 1, n == 19_999, False)
    obs, expected = bank.episodes[0].obs, np.arange(20_001)
    for key in (0, -1, np.int32(5), [3, -2], slice(None, None, -7), expected < 2, np.uint8([1]), ...):
        assert np.array_equal(obs[key], expected[key])
    with pytest.raises(IndexError):
        obs[20_001]
    assert peak_bytes(lambda: obs[5]) < 20_000


def test_long_windows_take_memory_in_proportion_to_the_batch():
    world = World(1000, obs="vector", end=0.002).play(1000)
    twin.assert_batch(world.bank, world.bank.sample(64, n_steps=65536), world.twin, 65536)
    assert peak_bytes(lambda: world.bank.sample(512, n_steps=65536)) < 10e6


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_short_floats_are_taken(name):
    jnp = pytest.importorskip("jax.numpy")
    bank = Bank(4, TWO, spaces.Box(-1, 1, (2,)))
    for action in (jnp.array([0.5, -1], name), torch.tensor([0.5, -1]).to(getattr(torch, name))):
        bank.add(0, action, action[0], 0, False, False)
    assert bank.get(bank.ids).action.tolist() == [[0.5, -1]] * 2


def test_spaces_of_other_packages_are_named():
    with pytest.raises(ValueError, match="its Box is from the old gym package"):
        Bank(4, type("Box", (), {"__module__": "gym.spaces.box"})(), TWO)
    game = pytest.importorskip("pettingzoo.classic.rps.rps").env()
    with pytest.raises(ValueError, match="a space for each agent, as PettingZoo"):
        Bank.for_env(game, 4)


@pytest.mark.parametrize("n", [3, [3], (2, 3)])
def test_multi_binary_comes_back_equal(n):
    assert pickle.loads(
        pickle.dumps(Bank(4, spaces.MultiBinary(n), TWO))
    ).observation_space == spaces.MultiBinary(n)


def play(env, bank, steps, observe=lambda obs: obs, action=None):
    obs, played = observe(env.reset(seed=0)[0]), []
    env.action_space.seed(0)
    for _ in range(steps):
        chosen = env.action_space.sample() if action is None else action
        next_obs, reward, terminated, truncated, info = env.step(chosen)
        bank.add(obs, chosen, reward, observe(next_obs), terminated, truncated, info)
        obs = observe(next_obs)
        played.append((next_obs, reward, terminated, info))
    return played


def test_the_autoreset_wrappers_reset_steps_are_left_out():
    env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.Autoreset(gym.make("CartPole-v1")))
    played = play(env, bank := Bank.for_env(env, 1000), 200)
    assert 200 > len(bank) == sum(reward for _, reward, _, _ in played) == bank.get(bank.ids).reward.sum()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_vectors_that_play_on_after_a_lost_life(mode):
    env = AtariVectorEnv("breakout", 1, life_loss_info=True, autoreset_mode=mode)
    played = play(env, bank := Bank.for_env(env, 1000), 200, action=np.array([1]))
    frames = [info["episode_frame_number"][0] for *_, info in played]
    (restart,) = np.flatnonzero(np.diff(frames) < 0) + 1
    expected = [obs[0] for obs, *_ in played]
    if mode == "NextStep":
        del expected[restart]
    else:
        expected[restart] = played[restart][3]["final_obs"][0]
    assert len(bank.episodes) > 5 and np.array_equal(bank.get(bank.ids).next_obs, expected)


def test_a_loop_that_passes_no_info_loses_no_step_after_a_lost_life():
    env = AtariVectorEnv("breakout", 1, life_loss_info=True)
    told, untold = Bank.for_env(env, 1000), Bank.for_env(env, 1000)
    obs, _ = env.reset(seed=0)
    for _ in range(200):
        next_obs, reward, *ends, info = env.step(action := np.array([1]))
        told.add(obs, action, reward, next_obs, *ends, info)
        untold.add(obs, action, reward, next_obs, *ends)
        obs = next_obs
    assert len(untold) == 199 and twin.same(untold.get(untold.ids), told.get(told.ids))


def test_a_list_of_infos_is_read():
    banks = []
    for wrap in (lambda env: env, gym.wrappers.vector.DictInfoToList):
        env = wrap(
            gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
        )
        banks.append(Bank.for_env(env, 1000))
        play(env, banks[-1], 60)
    assert len(banks[0].episodes) > 3 and twin.same(*(bank.get(bank.ids) for bank in banks))
