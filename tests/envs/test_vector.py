from contextlib import closing
from functools import partial

import ale_py
import envpool
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from replaybank.envs.vector import GymnasiumVecEnv
from tests.envs.scripted import Counter, Noise

every_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


class Copying(gym.ObservationWrapper):
    """Gymnasium's same-step vectors keep the last observation across a reset, so it must not be reused."""

    def observation(self, observation):
        return observation.copy()


@every_mode
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_episodes_restart_in_the_same_step(vector, mode, tmp_path):
    wrap = Copying if mode is AutoresetMode.SAME_STEP else gym.Wrapper
    builders = [lambda: wrap(Counter(2)), lambda: wrap(Counter(3, times_out=True))]
    with closing(
        GymnasiumVecEnv(vector(builders, copy=False, autoreset_mode=mode), monitor_dir=tmp_path)
    ) as env:
        first = env.reset()
        steps = [env.step(np.zeros(2, dtype=int)) for _ in range(6)]
        assert env.reset_infos == [{"fresh": True}] * 2
        assert env.get_attr("length") == [2, 3] and not env.has_attr("width")
        env.set_attr("length", 5)
        assert env.env_method("get_wrapper_attr", "length") == [5, 5]
    assert first.tolist() == [[1, 0], [1, 0]]
    for number, (observations, rewards, dones, infos) in enumerate(steps, 1):
        assert rewards.tolist() == [2, 2]
        for index, length in enumerate((2, 3)):
            finished, step = divmod(number, length)
            assert (observations[index].tolist(), dones[index]) == ([finished + 1, step], step == 0)
            expected = {"step": step or length, "TimeLimit.truncated": step == 0 and index == 1}
            if step == 0:
                del infos[index]["episode"]["t"]
                expected |= {
                    "terminal_observation": [finished, length],
                    "episode": {"r": 2 * length, "l": length},
                }
            np.testing.assert_equal(infos[index], expected)
    assert sorted(load_results(tmp_path).r) == [4, 4, 4, 6, 6]


@every_mode
def test_dict_observations_equal_sb3s(mode):
    builders = [Noise, lambda: gym.wrappers.TimeLimit(Noise(), 2)]
    ours, theirs = GymnasiumVecEnv(SyncVectorEnv(builders, autoreset_mode=mode)), DummyVecEnv(builders)
    ours.seed(4), theirs.seed(4)
    np.testing.assert_equal(ours.reset(), dict(theirs.reset()))
    for actions in np.zeros((7, 2), dtype=int):
        (observations, *rest), (expected, *expected_rest) = ours.step(actions), theirs.step(actions)
        for info in rest[-1]:
            info.pop("episode", None)
        np.testing.assert_equal([observations, rest], [dict(expected), expected_rest])


@pytest.mark.parametrize(
    "build",
    [
        partial(ale_py.AtariVectorEnv, "breakout", 2, autoreset_mode="NextStep"),
        partial(ale_py.AtariVectorEnv, "breakout", 2, autoreset_mode="SameStep"),
        partial(envpool.make_gymnasium, "Breakout-v5", num_envs=2),
    ],
)
def test_native_vectors_invent_no_transition(build):
    with closing(GymnasiumVecEnv(build())) as env:
        before, games = env.reset(), 0
        for _ in range(130):
            after, _, dones, infos = env.step(np.array([1, 0]))
            reached = np.array(
                [info.get("terminal_observation", row) for info, row in zip(infos, after, strict=True)]
            )
            assert np.array_equal(reached[:, :-1], before[:, 1:])
            before, games = after, games + dones
        assert games.tolist() == [1, 0] and infos[0]["lives"] == 5


@pytest.mark.parametrize("wrap", [lambda pool: pool, gym.vector.VectorWrapper])
def test_a_pool_plays_on_after_a_lost_life(wrap):
    pool = envpool.make_gymnasium("Breakout-v5", num_envs=2, episodic_life=True)
    with closing(GymnasiumVecEnv(wrap(pool))) as env:
        env.reset()
        steps = [env.step(np.array([1, 1])) for _ in range(200)]
        for index in range(2):
            lives = [infos[index]["lives"] for _, _, dones, infos in steps if dones[index]]
            assert lives[:6] == [4, 3, 2, 1, 0, 4]
        env.reset()
        assert [info["lives"] for info in env.reset_infos] == [5, 5]


def test_ale_with_life_loss_info_plays_every_life_or_is_refused():
    build = partial(gym.make_vec, "ALE/Breakout-v5", 1, life_loss_info=True)
    with pytest.raises(ValueError, match="only first lives"):
        GymnasiumVecEnv(build())
    with closing(GymnasiumVecEnv(build(autoreset_mode="SameStep"))) as env:
        env.reset()
        steps = [env.step(np.array([1])) for _ in range(200)]
    assert [infos[0]["lives"] for _, _, dones, infos in steps if dones[0]][:4] == [4, 3, 2, 1]


@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
def test_a_directly_built_ale_vector_is_refused_before_it_restarts_at_a_lost_life(option):
    def lives_at_ends(vector):
        with closing(GymnasiumVecEnv(vector)) as env:
            env.seed(0)
            env.reset()
            steps = [env.step(np.array([1, 0])) for _ in range(100)]
        return [infos[0]["lives"] for _, _, dones, infos in steps if dones[0]][:3]

    build = partial(ale_py.AtariVectorEnv, "breakout", 2, **{option: True})
    with pytest.raises(RuntimeError, match=r"at a lost life.*SameStep"):
        lives_at_ends(build())
    assert len(lives_at_ends(build(autoreset_mode="SameStep"))) == 3
    if option == "episodic_life":
        assert lives_at_ends(gym.make_vec("ALE/Breakout-v5", 2, episodic_life=True)) == [4, 4, 4]


def test_an_inner_monitor_keeps_the_last_word():
    class Lives(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, True, truncated, info

        def reset(self, **kwargs):
            return self.env.reset(**kwargs) if self.env.needs_reset else (self.unwrapped.screen, {})

    env = GymnasiumVecEnv(SyncVectorEnv([lambda: Lives(Monitor(Counter(3)))]))
    env.reset()
    assert [env.step(np.array([0]))[3][0].get("episode", {}).get("r") for _ in range(3)] == [None, None, 6]


def test_ppo_trains():
    model = PPO(
        "MlpPolicy", GymnasiumVecEnv(gym.make_vec("CartPole-v1", 2, "sync")), n_steps=64, n_epochs=1, seed=0
    )
    assert all(episode["r"] == episode["l"] for episode in model.learn(128).ep_info_buffer)
    assert model.ep_info_buffer


def test_a_vector_that_cannot_restart_one_episode_is_refused():
    env = GymnasiumVecEnv(gym.make_vec("CartPole-v1", 8))
    env.seed(0)
    env.reset()
    with pytest.raises(RuntimeError, match="vectorization_mode='sync'"):
        for _ in range(50):
            env.step(np.zeros(8, dtype=int))
    with (
        closing(AsyncVectorEnv([Counter], shared_memory=False)) as vector,
        pytest.raises(ValueError, match="SameStep"),
    ):
        GymnasiumVecEnv(vector)
    with pytest.raises(TypeError, match="not Counter"):
        GymnasiumVecEnv(Counter())
