"""`Bank.for_env` on MO-Gymnasium's environments, against a plain list of what they gave."""

import mo_gymnasium as mo
import numpy as np
import pytest
from gymnasium import wrappers
from mo_gymnasium.wrappers import LinearReward
from mo_gymnasium.wrappers.vector import MOAsyncVectorEnv, MORecordEpisodeStatistics, MOSyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

from replaybank import Bank

GAMMA = 0.9


def treasure():
    return mo.make("deep-sea-treasure-v0", max_episode_steps=6)


def treasure_in_pixels():
    env = mo.make("deep-sea-treasure-v0", max_episode_steps=6, render_mode="rgb_array")
    return wrappers.ResizeObservation(wrappers.AddRenderObservation(env), (44, 44))


def assert_holds(bank, played):
    """`played` has a list for each episode, with (id, obs, reward, next_obs, terminated) for each step."""
    assert len(bank) == sum(map(len, played))
    for steps in filter(None, played):
        ids, obs, rewards, next_obs, terminated = map(np.array, zip(*steps, strict=True))
        batch = bank.get(ids, n_steps=3)
        assert batch.reward.shape == batch.discount.shape == rewards.shape
        assert_array_equal(batch.obs, obs)
        for t in range(len(steps)):
            powers = GAMMA ** np.arange(len(steps) - t)
            last = t + len(powers[:3]) - 1
            assert_allclose(batch.reward[t], powers[:3] @ rewards[t : t + 3], 1e-5, 1e-6)
            assert_allclose(batch.discount[t], GAMMA ** len(powers[:3]) * (not terminated[last]), 1e-6)
            assert_allclose(bank.returns_to_go([ids[t]])[0], powers @ rewards[t:], 1e-5, 1e-6)
            assert_array_equal(batch.next_obs[t], next_obs[last])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (treasure_in_pixels, (2,)),
        (lambda: mo.make("fruit-tree-v0"), (6,)),
        (lambda: LinearReward(treasure(), np.array([0.8, 0.2])), ()),
    ],
    ids=["pixels", "six objectives", "made scalar"],
)
def test_one_environment(make, shape, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = make()
    env.action_space.seed(0)
    bank = Bank.for_env(env, 100, gamma=GAMMA)
    played = [[]]
    obs, _ = env.reset(seed=0)
    for _ in range(40):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, info = env.step(action)
        added = bank.add(obs, action, reward, next_obs, terminated, truncated, info)
        played[-1].append((added, obs, reward, next_obs, terminated))
        obs = next_obs
        if terminated or truncated:
            obs, _ = env.reset()
            played.append([])
    assert len(played) > 5 and bank.sample(4).reward.shape == (4, *shape)
    assert_holds(bank, played)


@pytest.mark.parametrize(
    "vector",
    [MOSyncVectorEnv, MOAsyncVectorEnv, lambda makers: MORecordEpisodeStatistics(MOSyncVectorEnv(makers))],
)
def test_a_vector(vector):
    envs = vector([treasure] * 2)  # as many as there are objectives, so only the values show a swap of axes
    envs.action_space.seed(0)
    bank = Bank.for_env(envs, 100, gamma=GAMMA)
    played = [[[]], [[]]]
    is_resetting = np.zeros(2, bool)
    obs, _ = envs.reset(seed=0)
    for _ in range(40):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        ids = bank.add(obs, action, reward, next_obs, terminated, truncated, info)
        for env, episodes in enumerate(played):
            if is_resetting[env]:
                episodes.append([])
            else:
                episodes[-1].append((ids[env], obs[env], reward[env], next_obs[env], terminated[env]))
        is_resetting = terminated | truncated
        obs = next_obs
    envs.close()
    held = bank.get(bank.ids)
    assert held.terminated.any() and held.truncated.any()
    assert_holds(bank, played[0] + played[1])
