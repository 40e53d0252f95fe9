"""An environment that writes each observation into the same array leaves the true values, or an error."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from replaybank import Bank
from tests.bank import twin
from tests.bank.test_vectors import (
    DISABLED,
    N_ENVS,
    NEXT_STEP,
    SAME_STEP,
    TASKS,
    Game,
    assert_same_as_alone,
    cart_pole,
    modes,
    play_with_resets,
)

TWO = spaces.Discrete(2)
PICTURE = spaces.Box(0, 255, (24, 24), np.uint8)


class Reusing(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.array = np.zeros(env.observation_space.shape, env.observation_space.dtype)

    def observation(self, obs):
        self.array[:] = obs
        return self.array


def pictured():
    def draw(state):
        return np.tile(state.view(np.uint8), 36).reshape(24, 24)

    return gym.wrappers.TransformObservation(cart_pole(), draw, PICTURE)


def play(env, bank, steps, obs=None, reset_every=None, convert=lambda obs: obs):
    obs = env.reset(seed=0)[0] if obs is None else obs
    for step in range(steps):
        next_obs, reward, terminated, truncated, _ = env.step(step // 3 % 2)
        bank.add(convert(obs), step // 3 % 2, reward, convert(next_obs), terminated, truncated)
        is_over = terminated or truncated or (reset_every and step % reset_every == 0)
        obs = env.reset()[0] if is_over else next_obs
    return bank


def assert_same_transitions(bank, expected):
    assert twin.same(bank.get(bank.ids, n_steps=3), expected.get(expected.ids, n_steps=3))
    assert [len(each) for each in bank.episodes] == [len(each) for each in expected.episodes]


@modes
@pytest.mark.parametrize("task", TASKS)
def test_a_vector_that_does_not_copy(task, mode):
    vector = SyncVectorEnv([TASKS[task]] * N_ENVS, copy=False, autoreset_mode=mode)
    assert_same_as_alone(Game(vector, mode).play(60), TASKS[task])


@modes
@pytest.mark.parametrize("cls", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("make", [cart_pole, pictured, TASKS["Dict"]])
def test_a_vector_that_does_not_copy_and_is_reset(make, cls, mode):
    vector = cls([make] * N_ENVS, copy=False, autoreset_mode=mode)
    assert_same_as_alone(play_with_resets(Game(vector, mode)), make)


@pytest.mark.parametrize("convert", [lambda obs: obs, lambda obs: obs[:], torch.from_numpy])
@pytest.mark.parametrize("make", [cart_pole, pictured])
def test_a_single_environment_that_reuses_its_array(make, convert):
    envs = Reusing(make()), make()
    reusing, copying = (play(env, Bank.for_env(env, 50), 90, None, 37, convert) for env in envs)
    assert len(copying.episodes) > 1
    assert_same_transitions(reusing, copying)


@pytest.mark.parametrize("convert", [np.copy, torch.tensor, lambda obs: obs // 2])
def test_a_loop_that_converts_both_after_the_step_is_refused(convert):
    env = Reusing(pictured())
    bank = Bank.for_env(env, 99)
    with pytest.raises(ValueError, match="Convert or copy obs before each step"):
        play(env, bank, 1, convert=convert)
    assert not len(bank)
    obs = convert(env.reset()[0])
    bank.add(obs, 0, 1.0, convert(env.step(0)[0]), False, False)
    assert len(bank) == 1


def test_a_wrapper_that_gives_the_same_dict_with_new_arrays():
    def keyed(observe):
        env = cart_pole()
        return gym.wrappers.TransformObservation(env, observe, spaces.Dict(state=env.observation_space))

    kept = {}
    envs = keyed(lambda state: kept.update(state=state) or kept), keyed(lambda state: {"state": state})
    assert_same_transitions(*(play(env, Bank.for_env(env, 99), 50) for env in envs))


@pytest.mark.parametrize("make", [cart_pole, pictured])
def test_a_first_observation_that_no_bank_saw_is_refused(make):
    env = Reusing(make())
    obs, _ = env.reset(seed=0)
    plain = Bank(9, env.observation_space, TWO)
    for each in (plain, plain.recorder(), Bank.for_env(env, 9)):
        with pytest.raises(ValueError, match=r"same memory as next_obs.*Copy obs before each step"):
            play(env, each, 1, obs)
        assert not len(each)


@pytest.mark.parametrize("make", [cart_pole, pictured])
def test_later_observations_come_from_the_bank_until_the_episode_ends(make):
    env, other = Reusing(make()), make()
    bank = Bank(99, env.observation_space, TWO)
    first = env.reset(seed=0)[0].copy()
    with pytest.raises(ValueError, match="same memory"):
        play(env, bank, 99, first)
    expected = play(other, Bank.for_env(other, 99), len(bank))
    assert len(bank.episodes) == 1
    assert_same_transitions(bank, expected)


def test_end_episode_does_not_let_the_last_episodes_observation_stand_in():
    env = Reusing(cart_pole())
    bank = Bank(99, env.observation_space, TWO)
    play(env, bank, 3, env.reset(seed=0)[0].copy())
    obs, _ = env.reset()
    bank.end_episode()
    with pytest.raises(ValueError, match="same memory"):
        play(env, bank, 1, obs)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP], ids=lambda mode: mode.value)
def test_a_bank_that_is_loaded_at_any_step_has_the_true_values_or_refuses(mode):
    game = Game(SyncVectorEnv([cart_pole] * N_ENVS, copy=False, autoreset_mode=mode), mode)
    expected = Game(SyncVectorEnv([cart_pole] * N_ENVS, autoreset_mode=mode), mode)
    refusals = 0
    for _ in range(40):
        loaded = copy.copy(game.play(1))
        loaded.vector, loaded.obs, loaded.rng, loaded.scripts = copy.deepcopy(
            (game.vector, game.obs, game.rng, game.scripts)
        )
        loaded.bank = pickle.loads(pickle.dumps(game.bank))
        expected.play(1 if expected.bank else 2)
        try:
            loaded.step()
        except ValueError as error:
            assert "same memory" in str(error)
            refusals += 1
        else:
            assert_same_transitions(loaded.bank, expected.bank)
    assert refusals < 10


def test_stacks_that_only_overlap_are_taken_as_they_are():
    frames = np.arange(9 * 24 * 24).reshape(9, 24, 24).astype(np.uint8)
    bank = Bank(9, spaces.Box(0, 255, (3, 24, 24), np.uint8), TWO)
    for step in range(6):
        bank.add(frames[step : step + 3], 0, 0.0, frames[step + 1 : step + 4], False, False)
    assert np.array_equal(bank.get(bank.ids).obs[:, 0], frames[:6])


def test_an_environment_that_gives_its_old_array_when_nothing_moves():
    states = list(np.eye(16, dtype=np.float32))

    def lake(observe):
        return gym.wrappers.TransformObservation(gym.make("FrozenLake-v1"), observe, spaces.Box(0, 1, (16,)))

    envs = lake(lambda cell: states[cell]), lake(lambda cell: states[cell].copy())
    assert_same_transitions(*(play(env, Bank.for_env(env, 300), 300, None, 5) for env in envs))


@pytest.mark.parametrize("make", [cart_pole, pictured])
@pytest.mark.parametrize("copies", [True, False])
def test_a_final_obs_that_the_reset_has_overwritten_is_refused(make, copies):
    vector = SyncVectorEnv([lambda: Reusing(make())] * N_ENVS, copy=copies, autoreset_mode=SAME_STEP)
    game = Game(vector, SAME_STEP)
    with pytest.raises(ValueError, match=r"already overwritten.*no_final_obs"):
        game.play(20)
    assert len(game.bank) == sum(map(len, game.scripts)) and not game.bank.episodes


@pytest.mark.parametrize("mode", [NEXT_STEP, DISABLED], ids=lambda mode: mode.value)
def test_other_modes_need_no_final_obs_from_such_environments(mode):
    vector = SyncVectorEnv([lambda: Reusing(cart_pole())] * N_ENVS, copy=False, autoreset_mode=mode)
    assert_same_as_alone(Game(vector, mode).play(60), cart_pole)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_batch_of_final_observations_that_is_next_obs_is_refused(convert):
    bank = Bank(9, spaces.Box(0, 9, (2,)), TWO, n_envs=2, autoreset="same_step")
    obs, next_obs = convert(np.zeros((2, 2), np.float32)), convert(np.ones((2, 2), np.float32))
    step = obs, np.zeros(2, int), np.zeros(2), next_obs, np.array([True, False]), np.zeros(2, bool)
    for call in (
        lambda: bank.add(*step, final_obs=next_obs[:]),
        lambda: bank.add(*step, {"final_observation": next_obs}),
        lambda: bank.extend(*(each[None] for each in step), final_obs=next_obs[None]),
    ):
        with pytest.raises(ValueError, match="already overwritten"):
            call()
    assert not len(bank)
    bank.add(*step, final_obs=next_obs + 0)
    assert len(bank) == 2


def test_a_final_obs_that_truly_equals_the_next_first_is_taken():
    states = list(np.eye(16, dtype=np.float32))

    def lake():
        env = TASKS["Discrete"]()
        return gym.wrappers.TransformObservation(
            env, lambda cell: states[cell].copy(), spaces.Box(0, 1, (16,))
        )

    game = Game(SyncVectorEnv([lake] * N_ENVS, autoreset_mode=SAME_STEP), SAME_STEP).play(100)
    assert sum(episode.obs[-1][0] for episode in game.bank.episodes) > 3
    assert_same_as_alone(game, lake)


def test_steps_that_were_collected_without_a_copy_are_refused():
    env = Reusing(cart_pole())
    bank = Bank.for_env(env, 9)
    obs = [env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(3))]
    zeros = [0, 0, 0]
    for each in (bank, bank.recorder()):
        with pytest.raises(ValueError, match="Copy each observation as you collect it"):
            each.extend(obs[:-1], zeros, zeros, obs[1:], zeros, zeros)
        with pytest.raises(ValueError, match="Copy each observation as you collect it"):
            each.add_episode(obs, zeros, zeros, terminated=True)
        assert not len(each)
        each.add_episode(
            [obs[0] + 1, obs[0] + 2, *obs[2:]], zeros, zeros, terminated=True
        )  # it only stood still
        assert len(each) == 3


@pytest.mark.parametrize("as_batch", [False, True])
def test_a_first_observation_is_forgotten_after_a_step_that_is_not_stored(as_batch):
    bank = Bank(9, spaces.Box(0, 9, (1,)), spaces.Discrete(2), autoreset="no_final_obs")
    one, two, three, four, five = np.float32([[1], [2], [3], [4], [5]])
    bank.add(one, 0, 0, two, False, False)
    bank.add(three, 0, 0, three, False, True)
    step = three, 0, 0, four, False, True
    bank.extend(*([each] for each in step)) if as_batch else bank.add(*step)
    with pytest.raises(ValueError, match="same memory"):
        bank.add(five, 0, 0, five, False, False)
    bank.add(four, 0, 0, five, False, False)
    assert bank.get(bank.ids).obs.tolist() == [[1], [4]]


@pytest.mark.parametrize("uncopied", ["obs", "next_obs"])
def test_extend_refuses_lists_of_which_only_one_was_copied(uncopied):
    def collected(change):
        reused = np.zeros(3, np.float32)
        lists = {"obs": [], "next_obs": []}
        for _ in range(4):
            lists["obs"].append(reused if uncopied == "obs" else reused.copy())
            reused += change
            lists["next_obs"].append(reused if uncopied == "next_obs" else reused.copy())
        return lists["obs"], np.zeros(4), np.zeros(4), lists["next_obs"], np.zeros(4), np.zeros(4)

    bank = Bank(10, spaces.Box(0, 9, (3,)), spaces.Discrete(2))
    with pytest.raises(ValueError, match=f"^{uncopied} is a list that holds one array"):
        bank.extend(*collected(change=1))
    assert len(bank) == 0
    assert len(bank.extend(*collected(change=0))) == 4


def test_lists_are_refused_also_if_reset_gives_an_array_of_its_own():
    obs = [np.zeros(3, np.float32), *[np.ones(3, np.float32)] * 4]
    zeros = np.zeros(4)
    bank = Bank(10, spaces.Box(0, 9, (3,)), spaces.Discrete(2))
    with pytest.raises(ValueError, match="later steps have overwritten"):
        bank.extend(obs[:-1], zeros, zeros, obs[1:], zeros, zeros)
    with pytest.raises(ValueError, match="later steps have overwritten"):
        bank.add_episode(obs, zeros, zeros, terminated=True)
    assert len(bank) == 0
