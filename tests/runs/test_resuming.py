"""Resuming with changed options, with any space, and on file systems that lack something."""

import errno
import fcntl
import multiprocessing
import os

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, SAC

import replaybank
from replaybank import ResumeCallback
from tests.scripted import Counter, Goals, vector
from tests.test_files import is_folder, refuse

SMALL = {"buffer_size": 40, "batch_size": 4, "learning_starts": 4, "seed": 0, "device": "cpu"}


def dqn(env=None, algorithm=DQN, policy_kwargs=(), **options):
    env = vector(env or Counter())
    keyed = isinstance(env.observation_space, spaces.Dict)
    ours = replaybank.CompressedDictReplayBuffer if keyed else replaybank.CompressedReplayBuffer
    return algorithm(
        "MultiInputPolicy" if keyed else "MlpPolicy",
        env,
        policy_kwargs={"net_arch": [4], **dict(policy_kwargs)},
        **SMALL | {"replay_buffer_class": ours} | options,
    )


def prioritized(**options):
    return dqn(algorithm=replaybank.PrioritizedDQN, replay_buffer_kwargs=options)


def her(**options):
    return dqn(
        Goals(3), replay_buffer_class=replaybank.CompressedHerReplayBuffer, replay_buffer_kwargs=options
    )


def optimized(**options):
    return dqn(policy_kwargs=options)


def sac(**options):
    return SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}, **SMALL | options)


def resumed(folder, first, second):
    first.learn(12, ResumeCallback(folder))
    checkpoints = ResumeCallback(folder)
    assert checkpoints.restore(second) == 12
    return second.learn(8, checkpoints, reset_num_timesteps=False)


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (prioritized, "alpha", 0.3),
        (prioritized, "beta", 0.9),
        (prioritized, "handle_timeout_termination", False),
        (prioritized, "output_dtype", "float"),
        (prioritized, "normalize_images", True),
        (her, "n_sampled_goal", 2),
        (her, "goal_selection_strategy", "final"),
        (her, "copy_info_dict", True),
        (optimized, "optimizer_class", th.optim.RMSprop),
        (sac, "ent_coef", 0.1),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_by_name(tmp_path, build, name, value):
    with pytest.raises(ValueError, match=f"{name} was"):
        resumed(tmp_path, build(), build(**{name: value}))


def test_other_changes_take_effect(tmp_path):
    changed = dqn(policy_kwargs={"optimizer_kwargs": {"eps": 0.5}}, learning_rate=0.25, learning_starts=16)
    model = resumed(tmp_path / "dqn", dqn(), changed)
    (group,) = model.policy.optimizer.param_groups
    assert (group["eps"], group["lr"], model._n_updates) == (0.5, 0.25, 3)  # at steps 8, 12 and 20
    assert resumed(tmp_path / "sac", sac(ent_coef=0.25), sac(ent_coef=0.5)).ent_coef_tensor == 0.5


def test_a_finished_warm_up_is_not_repeated(tmp_path):
    assert resumed(tmp_path, dqn(learning_starts=0), dqn(learning_starts=100)).learning_starts == 0


def test_beta_goes_on_from_where_it_was(tmp_path):
    prioritized(beta=0.5).learn(12, ResumeCallback(tmp_path))
    model = prioritized(beta=0.5)
    ResumeCallback(tmp_path).restore(model)
    assert model.replay_buffer.beta == 1
    model.replay_buffer.anneal_beta(0.5)
    assert model.replay_buffer.beta == 0.75


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiBinary([3]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 3]),
        spaces.Discrete(4),
        spaces.MultiDiscrete([2, 3], np.int32),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(-np.inf, np.inf, (2, 1), np.float64),
        spaces.Box(np.float16([0, 1]), np.float16([2, 3]), dtype=np.float16),
        spaces.Box(-3, 3, (1,), np.int8),
        spaces.Dict([("z", spaces.MultiBinary([3])), ("a", spaces.Discrete(2))]),
    ],
    ids=str,
)
def test_every_space_that_trains_resumes(tmp_path, space):
    def build():
        return dqn(gym.wrappers.TransformObservation(Counter(), lambda _: space.sample(), space))

    assert resumed(tmp_path, build(), build()).replay_buffer.size() == 20


def test_checkpoints_are_saved_where_chmod_and_fsync_on_a_folder_are_refused(tmp_path, monkeypatch):
    refuse(monkeypatch, "fsync", errno.EINVAL, is_folder)
    refuse(monkeypatch, "chmod", errno.EPERM)
    assert resumed(tmp_path, dqn(), dqn()).num_timesteps == 20


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_second_process_is_refused_on_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    def second():
        with pytest.raises(BlockingIOError, match=f"Another process is training.*process {os.getppid()}"):
            ResumeCallback(tmp_path).restore(model)

    monkeypatch.setattr(fcntl, "flock", flock)
    model = resumed(tmp_path, dqn(), dqn())
    with ResumeCallback(tmp_path):
        process = multiprocessing.get_context("fork").Process(target=second)
        process.start()
        process.join()
    assert process.exitcode == 0 and ResumeCallback(tmp_path).restore(dqn()) == 20


def test_the_restored_buffers_bank_has_the_scripts_gamma(tmp_path):
    assert resumed(tmp_path, dqn(gamma=0.9), dqn(gamma=0.5)).replay_buffer.bank.gamma == 0.5
