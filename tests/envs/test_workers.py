import pickle
import subprocess
import sys
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from replaybank.envs.workers import TransposeImagesIfRequired, VecEnv, VecPyTorch, make_env
from tests.envs.scripted import Counter, Noise


def test_images_are_transposed_inside_a_dict():
    env, plain = TransposeImagesIfRequired(Noise()), Noise().reset(seed=0)[0]
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    np.testing.assert_equal(observation, plain | {"image": plain["image"].transpose(2, 0, 1)})


@pytest.mark.parametrize(
    ("shape", "op", "expected"),
    [
        ((84, 84, 4), (2, 0, 1), (4, 84, 84)),
        ((2, 5, 3), (2, 0, 1), (3, 2, 5)),
        ((4, 84, 84), (2, 0, 1), (4, 84, 84)),
        ((4, 84, 80), (1, 2, 0), (84, 80, 4)),
        ((84, 80), (2, 0, 1), (84, 80)),
    ],
)
def test_only_images_that_need_it_are_transposed(shape, op, expected):
    env = Counter()
    env.observation_space = Box(0, 1, shape)
    wrapped = TransposeImagesIfRequired(env, op)
    assert wrapped.observation_space.shape == wrapped.observation(np.zeros(shape)).shape == expected


def test_each_worker_has_its_own_seed_and_log(tmp_path):
    identities = [
        (0, 0, 0, "train"),
        (1, 0, 0, "train"),
        (0, 1, 0, "train"),
        (0, 0, 1, "train"),
        (0, 0, 0, "test"),
    ]
    firsts = set()
    for *indices, mode in identities:
        with make_env(Noise, {}, *indices, tmp_path / "logs", ("level",), mode, seed=0)() as env:
            firsts.add(env.reset()[0]["vector"].tobytes())
            for _ in range(3):
                env.step(0)
            firsts.add(env.reset()[0]["vector"].tobytes())
    assert len(firsts) == 10
    assert load_results(tmp_path / "logs")[["r", "level"]].values.tolist() == [[3, 7]] * 5


def test_env_fn_gets_the_indices_that_it_names_and_a_copy_of_its_arguments():
    seen = []

    def env_fn(levels, index_env, index_col_worker=None, **others):
        seen.append((levels.pop(), index_col_worker, index_env, others))
        return Counter()

    kwargs = {"levels": [5]}
    build = make_env(env_fn, kwargs, 1, 2, 3)
    build(), build()
    VecEnv.create_factory(env_fn, kwargs)[0](index_col_worker=4)
    assert seen[:2] == [(5, 1, 3, {})] * 2 and seen[-1] == (5, 4, 0, {})
    assert kwargs == {"levels": [5]}


def test_the_seed_of_env_fn_makes_runs_repeat():
    def first(**kwargs):
        return make_env(lambda seed=0: Noise(), kwargs, 0, 0, 0)().reset()[0]["vector"].tolist()

    assert first() == first(seed=0) != first(seed=1)


def test_a_pickled_factory_builds_the_same_vector_in_a_fresh_process():
    factory, action_space, observation_space = VecEnv.create_factory(lambda: Noise())
    assert (action_space.n, observation_space["image"].shape) == (2, (3, 6, 8))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)().reset()['image'].tolist())"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps(factory), timeout=300
    )
    assert printed.decode().strip() == str(factory().reset()["image"].tolist())


def test_a_vector_of_tensors(tmp_path):
    with closing(VecEnv.create_factory(Noise, vec_env_size=2, log_dir=tmp_path)[0]()) as env:
        first = env.reset()
        assert env.num_envs == 2 and not first["image"][0].equal(first["image"][1])
        for _ in range(2):
            before, rewards, dones, _ = env.step(torch.zeros(2, 1, dtype=torch.long))
        assert rewards.equal(torch.ones(2, 1)) and dones.equal(torch.zeros(2, 1))
        after = env.reset_single_env(1)
        assert all(
            after[key][0].equal(before[key][0]) and not after[key][1].equal(before[key][1]) for key in after
        )
        assert after["image"][1].max() > 1 >= after["vector"][1].max()
        assert env.step(torch.zeros(2, dtype=torch.long))[2].tolist() == [[1], [0]]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"train_1_1_{i}.monitor.csv" for i in range(2)
    ]


def test_the_terminal_observation_survives_an_environment_that_reuses_its_array():
    env = VecEnv.create_factory(Counter, {"length": 1})[0]()
    env.reset()
    observations, _, _, infos = env.step(torch.tensor([0]))
    assert (observations.tolist(), infos[0]["terminal_observation"].tolist()) == ([[2, 0]], [1, 1])


def test_reset_single_env_leaves_the_other_stacks():
    env = VecPyTorch(VecFrameStack(VecMonitor(DummyVecEnv([partial(Counter, 4)] * 2)), 3), "cpu")
    actions = torch.zeros(2, dtype=torch.long)
    first = env.reset()
    env.step(actions), env.step(actions)
    assert env.reset_single_env(0).tolist() == [[0, 0, 0, 0, 2, 0], [1, 0, 1, 1, 1, 2]]
    assert env.step(actions)[0].tolist() == [[0, 0, 2, 0, 2, 1], [1, 1, 1, 2, 1, 3]]
    assert [env.step(actions)[3][0] for _ in range(3)][-1]["episode"]["l"] == 4
    assert first.tolist() == [[0, 0, 0, 0, 1, 0]] * 2


def test_reset_single_env_through_sb3s_wrappers_equals_a_full_reset():
    def build():
        venv = VecNormalize(DummyVecEnv([Noise] * 2), training=False, norm_obs_keys=["vector"])
        env = VecPyTorch(VecFrameStack(VecTransposeImage(venv), 2), "cpu")
        env.seed(0)
        env.reset()
        env.step(np.zeros(2, dtype=int))
        return env

    single, full = build().reset_single_env(1), build().reset()
    assert all(single[key][1].equal(full[key][1]) for key in full)


def test_bad_input():
    with pytest.raises(ValueError, match="vec_env_size"):
        VecEnv.create_factory(Counter, vec_env_size=0)
    with pytest.raises(TypeError, match=r"must return a gymnasium\.Env"):
        VecEnv.create_factory(lambda: "CartPole-v1")
    with pytest.raises(ValueError, match="'train' or 'test'"):
        VecEnv.create_factory(gym.make, {"id": "CartPole-v1"}, 2)[0](mode="eval")
    with pytest.raises(ValueError, match="order of the axes"):
        TransposeImagesIfRequired(Noise(), (0, 1))
    env = VecPyTorch(VecCheckNan(DummyVecEnv([Counter])), "cpu")
    env.reset()
    with pytest.raises(ValueError, match="below num_envs=1"):
        env.reset_single_env(1)
    with pytest.raises(TypeError, match="VecCheckNan"):
        env.reset_single_env(0)
