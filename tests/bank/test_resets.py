"""A bank that was given its environment sees each reset. Any other loop calls `end_episode`."""

import copy
import gc
import pickle
import weakref

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from replaybank import Bank
from tests.bank.test_vectors import (
    N_ENVS,
    SEED,
    TASKS,
    Game,
    assert_same_as_alone,
    cart_pole,
    modes,
)

lake = TASKS["Discrete"]


def short_episodes(env, add, after_reset=lambda: None, episodes=60):
    """Reset after five steps at most. Gives each episode's observations."""
    rng, played = np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for _ in range(episodes):
        played.append([obs])
        for _ in range(5):
            action = int(rng.integers(4))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            add(obs, action, reward, next_obs, terminated, truncated)
            played[-1].append(obs := next_obs)
            if terminated or truncated:
                break
        obs, _ = env.reset()
        after_reset()
    assert sum(each[-1] == 0 for each in played) > 5  # so many end where the next begins
    return played


def observations(bank):
    return [episode.obs[:].tolist() for episode in bank.episodes]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_reset_on_the_start_cell_is_seen(on_disk, tmp_path):
    env = gym.make("FrozenLake-v1")
    with Bank.for_env(env, 999, directory=tmp_path / "bank" if on_disk else None) as bank:
        played = short_episodes(env, bank.add)
        assert observations(bank) == played
        last = bank.get([episode.id[-1] for episode in bank.episodes], n_steps=3)
        assert (last.terminated | last.truncated).all()
        assert last.next_obs.tolist() == [each[-1] for each in played]
    assert not on_disk or observations(Bank.load(tmp_path / "bank")) == played


def test_a_reset_is_seen_through_a_wrapper_that_came_later():
    env = gym.make("FrozenLake-v1")
    bank = Bank.for_env(env, 999)
    played = short_episodes(gym.wrappers.RecordEpisodeStatistics(env), bank.add)
    assert observations(bank) == played


@pytest.mark.parametrize("way", ["extend", "extend after each reset", "add after each reset"])
def test_steps_that_are_added_late_end_at_the_right_step(way):
    env, steps = gym.make("FrozenLake-v1"), []
    bank = Bank.for_env(env, 999)

    def hand_over():
        if way.startswith("extend") and steps:
            bank.extend(*zip(*steps, strict=True))
        else:
            for step in steps:
                bank.add(*step)
        steps.clear()

    played = short_episodes(env, lambda *step: steps.append(step), hand_over if " " in way else lambda: None)
    hand_over()
    bank.end_episode()
    assert observations(bank) == played


def test_two_banks_see_one_environment():
    env = gym.make("FrozenLake-v1")
    banks = [Bank.for_env(env, 999) for _ in range(2)]
    played = short_episodes(env, lambda *step: [bank.add(*step) for bank in banks])
    assert observations(banks[0]) == observations(banks[1]) == played


def test_resets_of_an_environment_that_only_lent_its_spaces_cut_nothing():
    env, evaluated = cart_pole(), cart_pole()
    bank, (obs, _) = Bank.for_env(evaluated, 999), env.reset(seed=0)
    for step in range(9):
        next_obs, reward, terminated, truncated, _ = env.step(step % 2)
        bank.add(obs, step % 2, reward, next_obs, terminated, truncated)
        for _ in range(2 * (step % 2)):
            evaluated.reset()
            evaluated.step(0)
        obs = next_obs
    assert bank.get([0], n_steps=99, gamma=1).reward == 9


def test_an_evaluation_on_the_same_environment_ends_only_the_episode_that_it_broke_into():
    env = gym.make("FrozenLake-v1")
    bank = Bank.for_env(env, 999)

    def evaluate():
        env.step(1)
        env.reset()

    played = short_episodes(env, bank.add, evaluate)
    assert observations(bank) == played


def test_the_environment_pickles_and_copies_without_its_bank_and_does_not_keep_it_alive():
    env = gym.make("FrozenLake-v1")
    bank = Bank.for_env(env, 999)
    env.reset(seed=0)
    bank.add(0, 0, 0, env.step(3)[0], False, False)
    for other in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        other.unwrapped.s = env.unwrapped.s = 14
        assert other.reset()[0] == other.unwrapped.s == 0 and env.unwrapped.s == 14
        assert not bank.episodes
    assert b"replaybank" not in pickle.dumps(env)
    ring = weakref.ref(bank._ring)
    del bank
    gc.collect()
    assert ring() is None
    assert env.reset()[0] == 0


def test_a_shallow_copy_of_the_environment_steps_on_its_own():
    env = gym.make("FrozenLake-v1", is_slippery=False).unwrapped
    banks = [Bank.for_env(env, 9) for _ in range(2)]
    env.reset(seed=0)
    other = copy.copy(env)
    banks[0].add(0, 2, 0, env.step(2)[0], False, False)
    assert other.step(1)[0] == 4
    assert (env.s, other.s) == (1, 4)
    other.reset()
    assert env.s == 1 and not banks[0].episodes


def test_a_method_that_the_user_had_replaced_stays_so_in_a_copy():
    env = gym.make("FrozenLake-v1").unwrapped
    env.step = abs
    Bank.for_env(env, 9)
    assert env.step(-3) == copy.deepcopy(env).step(-3) == 3


@pytest.mark.parametrize("way", ["bank", "device", "recorder"])
def test_any_other_loop_calls_end_episode(way):
    env = gym.make("FrozenLake-v1")
    bank = Bank(999, env.observation_space, env.action_space)
    taker = {"bank": lambda: bank, "device": lambda: bank.on("cpu"), "recorder": bank.recorder}[way]()
    played = short_episodes(env, taker.add, taker.end_episode)
    if way == "recorder":
        bank.add_chunk(taker.take())
    assert observations(bank) == played


def test_end_episode_ends_only_those_named_and_changes_no_finished_episode():
    bank, zeros = Bank(99, *[spaces.Discrete(2)] * 2, n_envs=3, autoreset="disabled"), [0, 0, 0]
    bank.end_episode()
    bank.add(zeros, zeros, zeros, [0, 0, 0], [True, False, False], zeros)
    for ids, cause in [([3], "numbered 0 to 2"), ([0.5], "list of integers")]:
        with pytest.raises(ValueError, match=cause):
            bank.end_episode(ids)
    for ids in ([], [0, 2], [2]):
        bank.end_episode(ids)
    batch = bank.get(bank.ids)
    assert batch.terminated.tolist() == [True, False, False]
    assert batch.truncated.tolist() == [False, False, True]
    assert batch.discount.tolist() == pytest.approx([0, 0.99, 0.99])


def play_with_many_resets(game, after_reset=lambda envs: None):
    rng = np.random.default_rng(1)
    for turn in range(60):
        game.play_to_an_end() if turn % 3 else game.play(2)
        mask = None if turn % 2 else game.ended | (np.arange(N_ENVS) == rng.integers(N_ENVS))
        game.reset(None if mask is None else mask.copy())
        after_reset(None if mask is None else np.flatnonzero(mask))
    return game.play(9)


@modes
@pytest.mark.parametrize("cls", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_that_is_reset_just_after_an_end_loses_no_step(cls, mode):
    assert_same_as_alone(play_with_many_resets(Game(cls([lake] * N_ENVS, autoreset_mode=mode), mode)), lake)


@modes
def test_nor_does_one_that_the_bank_does_not_see(mode):
    game = Game(SyncVectorEnv([lake] * N_ENVS, autoreset_mode=mode), mode)
    game.bank = game.bank.copy()
    assert_same_as_alone(play_with_many_resets(game, game.bank.end_episode), lake)


def test_the_autoreset_wrapper_that_is_reset_just_after_an_end():
    env = gym.wrappers.Autoreset(lake())
    bank, rng, played = Bank.for_env(env, 999), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    is_due = False
    for _ in range(400):
        action = int(rng.integers(4))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        bank.add(obs, action, reward, next_obs, terminated, truncated)
        played += [] if is_due else [(obs, action, next_obs)]
        obs, is_due = next_obs, terminated or truncated
        if is_due and rng.random() < 0.5:
            obs, is_due = env.reset()[0], False
    batch = bank.get(bank.ids)
    assert list(zip(batch.obs, batch.action, batch.next_obs, strict=True)) == played


class RunningMean:
    def __init__(self):
        self.mean, self.count = 0.0, 0

    def update(self, obs):
        self.count += 1
        self.mean += (obs.mean(0) - self.mean) / self.count

    def __call__(self, obs):
        return (obs - self.mean).astype(np.float32)


@pytest.mark.parametrize(("is_seen", "cost"), [(True, 0), (True, 0.1), (False, 0), (False, 0.1)])
def test_a_loop_that_normalizes_with_running_statistics_stores_no_reset_step(is_seen, cost):
    vector, normalize = SyncVectorEnv([cart_pole] * N_ENVS), RunningMean()
    bank = Bank.for_env(vector, 999, fields={"env": spaces.Discrete(N_ENVS)})
    bank = bank if is_seen else bank.copy()
    obs, _ = vector.reset(seed=SEED)
    rng, is_due, expected = np.random.default_rng(0), np.zeros(N_ENVS, bool), []
    for _ in range(100):
        action = rng.integers(2, size=N_ENVS)
        next_obs, reward, terminated, truncated, _ = vector.step(action)
        normalize.update(next_obs)
        step = normalize(obs), action, reward - cost, normalize(next_obs), terminated, truncated
        ids = bank.add(*step, env=np.arange(N_ENVS))
        assert np.array_equal(ids == -1, is_due)
        expected.append((step[0][~is_due], step[3][~is_due]))
        obs, is_due = next_obs, terminated | truncated
    batch = bank.get(bank.ids)
    assert np.array_equal((batch.obs, batch.next_obs), np.concatenate(expected, axis=1))
    assert len(bank) < 100 * N_ENVS - 10
