import pickle

import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import replaybank
from replaybank import CompressedHerReplayBuffer
from tests.play import assert_same, assert_same_samples


def goal_env(n_envs=2, images=True):
    return DummyVecEnv([lambda: BitFlippingEnv(6, image_obs_space=images)] * n_envs)


def build(cls, env, size=46, **options):
    return cls(size, env.observation_space, env.action_space, env, "cpu", env.num_envs, **options)


def play(env, steps, *buffers):
    replaybank.warm_up(buffers, env.num_envs, env, None, warmup_steps=steps * env.num_envs, seed=steps)


@pytest.mark.parametrize("images", [True, False])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_equals_sb3_through_wrapping_and_saving(strategy, images, tmp_path):
    env, options = goal_env(images=images), {"goal_selection_strategy": strategy, "copy_info_dict": images}
    ours, theirs = (build(cls, env, **options) for cls in (CompressedHerReplayBuffer, HerReplayBuffer))
    for steps in (10, 17, 30, 9):
        play(env, steps, ours, theirs)
        assert_same_samples(ours, theirs, 64)
        ours.save(tmp_path / "saved")
        ours = pickle.loads(pickle.dumps(ours)) if steps % 2 else replaybank.load(tmp_path / "saved", "cpu")
        with pytest.raises(ValueError, match="set_env"):
            ours.sample(1)
        ours.set_env(env)
        assert_same(ours.ep_length, theirs.ep_length)
        np.testing.assert_equal(ours.infos.tolist(), theirs.infos.tolist())
    assert ours.memory_report().get("infos", 0) > 10_000 if images else "infos" not in ours.memory_report()


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_stay_in_an_episode_that_wraps_round_the_ring(strategy):
    env = goal_env(1)
    env.reset()
    buffer = build(CompressedHerReplayBuffer, env, size=12, goal_selection_strategy=strategy)
    for number in range(15):  # three episodes of five steps; the last lies in slots 10, 11, 0, 1 and 2
        obs = {
            key: np.full((1, *space.shape), number, np.uint8) for key, space in env.observation_space.items()
        }
        buffer.add(obs, obs, [0], [0], [number % 5 == 4], [{}])
    np.random.seed(0)
    batch = buffer.sample(500).observations
    steps, goals = (batch[key].flatten(1)[:, 0] for key in ("observation", "desired_goal"))
    assert set(steps.tolist()) == set(range(5, 15))
    assert (steps // 5 == goals // 5).all()
    assert ((steps < 12) & (goals > 12)).any()


def test_a_refused_step_and_a_reset_leave_the_episode_records_right():
    env = goal_env()
    ours, theirs = (build(cls, env) for cls in (CompressedHerReplayBuffer, HerReplayBuffer))
    play(env, 23, ours, theirs)
    with pytest.raises(ValueError, match="action has shape"):
        ours.add(env.reset(), env.reset(), [0], [0, 0], [0, 0], [{}, {}])
    assert_same(ours.ep_length, theirs.ep_length)
    ours.reset()
    theirs = build(HerReplayBuffer, env)
    play(env, 8, ours, theirs)
    assert_same_samples(ours, theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_steps": 3}, "n_steps"),
        ({"prioritized": True}, "prioritized"),
        ({"goal_selection_strategy": "x"}, "future"),
    ],
)
def test_refused_options(options, message):
    with pytest.raises(ValueError, match=message):
        build(CompressedHerReplayBuffer, goal_env(), **options)


def test_a_snapshot_refuses_infos_that_are_not_data(tmp_path):
    env = goal_env(1)
    buffer = build(CompressedHerReplayBuffer, env, copy_info_dict=True)
    buffer.add(env.reset(), env.reset(), [0], [0], [True], [{"callback": len}])
    with pytest.raises(ValueError, match="builtin_function_or_method"):
        buffer.save(tmp_path / "saved")
    assert pickle.loads(pickle.dumps(buffer)).infos[0, 0] == {"callback": len}
