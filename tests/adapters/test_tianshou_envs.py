import gc
import multiprocessing
import pickle
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, SubprocVectorEnv
from tianshou.highlevel.env import EnvFactoryRegistered, EnvMode, VectorEnvType
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from replaybank.adapters.tianshou import AtariEnvFactory, AtariEpochStopCallback, make_atari_env
from replaybank.envs.supervised import WorkerError

BREAKOUT = "BreakoutNoFrameskip-v4"

with_and_without_envpool = pytest.mark.parametrize("envpool", [True, False])


def vector(task, mode, envpool, seed=0, **kwargs):
    factory = AtariEnvFactory(
        task, 2, use_envpool_if_available=envpool, venv_type=VectorEnvType.DUMMY, **kwargs
    )
    venv = factory.create_venv(1, mode, seed)
    assert isinstance(venv, DummyVectorEnv) != envpool
    venv.reset()
    return closing(venv)


@with_and_without_envpool
def test_tianshous_dqn_trains_and_tests(envpool, monkeypatch):
    if not envpool:
        monkeypatch.setitem(sys.modules, "envpool", None)
    env, training, test = make_atari_env(BREAKOUT, 0, 2, 1, frame_stack=2)
    assert isinstance(training, SubprocVectorEnv) != envpool
    assert (len(training), len(test), env.observation_space.shape) == (2, 1, (2, 84, 84))
    torch.manual_seed(0)
    net = Net(state_shape=env.observation_space.shape, action_shape=env.action_space.n)
    policy = DiscreteQLearningPolicy(
        model=net, action_space=env.action_space, eps_training=1, eps_inference=1
    )
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-4))
    before = next(net.parameters()).clone()
    buffer = VectorReplayBuffer(200, 2, ignore_obs_next=True, save_only_last_obs=True, stack_num=2)
    params = OffPolicyTrainerParams(
        training_collector=Collector(dqn, training, buffer, exploration_noise=True),
        max_epochs=1,
        epoch_num_steps=160,
        collection_step_num_env_steps=80,
        update_step_num_gradient_steps_per_sample=0.02,
        batch_size=4,
        show_progress=False,
        verbose=False,
    )
    with closing(training), closing(test):
        dqn.run_training(params)
        tested = Collector(dqn, test).collect(n_episode=1, random=True, reset_before_collect=True)
    assert not before.equal(next(net.parameters()))
    # A life of random Breakout can be as short as 23 steps; a game has five.
    assert buffer.terminated.any() and tested.lens[0] > 100


@with_and_without_envpool
@pytest.mark.parametrize("scale", [False, True])
def test_training_plays_every_life_of_a_game(envpool, scale):
    factory = AtariEnvFactory(BREAKOUT, 2, scale, envpool, VectorEnvType.DUMMY)
    net = Net(state_shape=(2, 84, 84), action_shape=4)
    policy = DiscreteQLearningPolicy(model=net, action_space=gym.spaces.Discrete(4))
    buffer = VectorReplayBuffer(900, 2)
    with closing(factory.create_venv(2, EnvMode.TRAINING, 0)) as venv:
        Collector(policy, venv, buffer).collect(n_step=900, random=True, reset_before_collect=True)
    for steps in (buffer[np.arange(450)], buffer[np.arange(450, 900)]):
        assert steps.info.lives[steps.done][:6].tolist() == [4, 3, 2, 1, 0, 4]
        if envpool:
            lost = np.flatnonzero(steps.done)[0]
            assert np.array_equal(steps.obs[lost + 1, 0], steps.obs_next[lost, 1])


@with_and_without_envpool
def test_only_training_clips_rewards(envpool):
    rewards = {}
    for mode in (EnvMode.TRAINING, EnvMode.TEST):
        with vector("MsPacmanNoFrameskip-v4", mode, envpool) as venv:
            rewards[mode] = {venv.step(np.array([3]))[1][0] for _ in range(90)}
    assert rewards == {EnvMode.TRAINING: {0, 1}, EnvMode.TEST: {0, 10}}


@with_and_without_envpool
def test_scaled_frames_and_seeds_on_an_id_that_skips(envpool):
    def frames(**kwargs):
        with vector("ALE/Breakout-v5", EnvMode.TRAINING, envpool, **kwargs) as venv:
            steps = [venv.step(np.array([0])) for _ in range(30)]
        # An unplayed ball is lost after some 100 frames.
        assert 15 <= next(number for number, step in enumerate(steps) if step[2][0]) <= 26
        return steps[12][0]

    scaled = frames(scale=True)
    assert scaled.dtype == np.float32
    assert np.array_equal(scaled, frames() / np.float32(255))


@pytest.mark.parametrize("task", ["AdventureNoFrameskip-v4", "ALE/Carnival-v5"])
def test_a_tall_game_is_whole_though_envpool_is_installed(task):
    def frames(envpool):
        factory = AtariEnvFactory(task, 2, use_envpool_if_available=envpool, venv_type=VectorEnvType.DUMMY)
        with closing(factory.create_venv(1, EnvMode.TRAINING, 0)) as venv:
            return [venv.reset()[0], *(venv.step(np.array([3]))[0] for _ in range(9))]

    assert np.array_equal(frames(True), frames(False))
    with pytest.raises(ValueError, match="only the top 210"):
        AtariEnvFactory(task, 2).envpool_factory.create_venv(task, 1, EnvMode.TEST, 0, {})


def test_the_factory_suits_the_high_level_api():
    factory = pickle.loads(pickle.dumps(AtariEnvFactory("ALE/Pong-v5", 3)))
    assert isinstance(factory, EnvFactoryRegistered) and "ALE/Pong-v5" in factory.pprints()
    factory.render_modes[EnvMode.WATCH] = "rgb_array"
    envs = factory.create_envs(1, 1, create_watch_env=True, seed=0)
    assert envs.info() == {"action_shape": 6, "state_shape": (3, 84, 84)}
    assert envs.training_envs.config["repeat_action_probability"] == 0.25
    assert envs.watch_env.render()[0].shape == (210, 160, 3)


def test_a_forked_worker_does_not_free_its_parents_pool():
    class Collecting(AtariEnvFactory):
        def create_env(self, *args, **kwargs):
            if multiprocessing.current_process().pid != parent:
                gc.collect()
            return super().create_env(*args, **kwargs)

    parent = multiprocessing.current_process().pid
    factory = Collecting(BREAKOUT, 1, use_envpool_if_available=False)
    cycle = [vector(BREAKOUT, EnvMode.TEST, envpool=True) for _ in range(8)]
    cycle.append(cycle)
    gc.collect()  # It is now old, so it will not soon be collected by chance.
    del cycle
    with closing(factory.create_venv(1, EnvMode.TEST, 0)) as venv:
        assert venv.reset()[0].shape == (1, 1, 84, 84)


@pytest.mark.parametrize("fault", ["raises", "is killed", "is killed unnoticed"])
def test_a_worker_that_fails(fault):
    venv = AtariEnvFactory(BREAKOUT, 1, use_envpool_if_available=False).create_venv(2, EnvMode.TEST, 0)
    processes = [worker.process for worker in venv.workers]
    if fault == "raises":
        with pytest.raises(WorkerError, match=r"(?s)Worker 1 raised.*Traceback.*IndexError"):
            venv.step(np.array([0, 99]))
    else:
        processes[1].kill()
        processes[1].join()
    if fault == "is killed":
        with pytest.raises(WorkerError, match="Worker 1 was killed by SIGKILL"):
            venv.step(np.array([0, 0]))
    venv.close()
    assert not any(process.is_alive() for process in processes)


@pytest.mark.parametrize(
    ("task", "threshold", "score", "stops"),
    [
        ("PongNoFrameskip-v4", None, 19.9, False),
        ("ALE/Pong-v5", None, 20, True),
        (BREAKOUT, None, 1e6, False),
        (BREAKOUT, 0, 0, True),
        (BREAKOUT, 30, 29, False),
    ],
)
def test_the_stop_callback(task, threshold, score, stops):
    env = SimpleNamespace(spec=replace(gym.spec(task), reward_threshold=threshold))
    context = SimpleNamespace(envs=SimpleNamespace(env=env))
    assert AtariEpochStopCallback(task).get_trainer_fn(context)(score) is stops


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("PnogNoFrameskip-v4", 0, 1, 1), "Did you mean 'PongNoFrameskip-v4'"),
        (("CartPole-v1", 0, 1, 1), "not an Atari game"),
        ((BREAKOUT, 0, 1, 0), "num_test_envs"),
        ((BREAKOUT, 0, 1, 1, False, 0), "frame_stack"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_atari_env(*arguments)


def test_a_missing_tianshou_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tianshou", None)
    monkeypatch.delitem(sys.modules, "replaybank.adapters.tianshou")
    with pytest.raises(ModuleNotFoundError, match=r"replaybank\[tianshou\]"):
        __import__("replaybank.adapters.tianshou")
