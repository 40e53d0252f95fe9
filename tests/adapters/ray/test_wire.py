"""What a run holds, and what an actor does with a request. Nothing here starts Ray."""

import pickle
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecTransposeImage

from replaybank import CompressedReplayBuffer, _core, make_env
from replaybank.adapters.ray import Workers
from replaybank.adapters.ray.actor import Actor, Job
from replaybank.adapters.ray.policies import Weights, pack_model
from replaybank.adapters.ray.wire import Parcel, ParcelWriter
from replaybank.adapters.ray.workers import CHUNK_LENGTH
from replaybank.collection import Collector, open_sink
from replaybank.collection.loop import store, store_coded
from replaybank.envs.workers import VecEnv
from tests.play import assert_same_samples
from tests.scripted import Counter, Goals, Lives, Picture, vector

EXPLORE = Job(0, (0,), explores=True)
PRECISE = spaces.Box(-2, 2, (2,), np.float64)


def tiny():
    return {"buffer_size": 100, "policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


def played_and_sent(env, steps):
    collector = Collector(env, None)
    collector.reset(0)
    played, writer = [collector.step() for _ in range(steps)], ParcelWriter(collector)
    for step in played:
        writer.write(step)
    writer.end_run()
    return played, Parcel(writer.parts, [])


@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (lambda: vector(Counter(5, reward=0.1), Counter(3, timeout=True)), 1100),
        (lambda: vector(Goals(4, action_space=PRECISE)), 20),
        (lambda: vector(Picture(6), Picture(9)), 20),
        (lambda: vector(gym.make("FrozenLake-v1")), 40),
        (lambda: vector(gym.make("Blackjack-v1"), gym.make("Blackjack-v1")), 10),
        (lambda: make_env("BreakoutNoFrameskip-v4", 1), 100),
    ],
    ids=["in two parts", "dict", "channel-last", "discrete", "tuple", "atari"],
)
def test_steps_arrive_as_they_were_played(build, steps):
    played, run = played_and_sent(build(), steps)
    assert any(step.dones.any() for step in played)
    for before, after in zip(played, pickle.loads(pickle.dumps(run)).steps(), strict=True):
        np.testing.assert_equal({name: getattr(after, name) for name in vars(before)}, vars(before))
        assert after.actions.dtype == before.actions.dtype
        assert np.shape(after.obs) == np.shape(before.obs)


def test_a_busy_game_travels_in_under_1000_bytes_a_transition():
    _, run = played_and_sent(make_env("EnduroNoFrameskip-v4", 1), CHUNK_LENGTH)
    assert len(pickle.dumps(run)) < 1000 * CHUNK_LENGTH


def test_a_packed_model_acts_alike_without_its_buffer_environment_or_optimiser():
    model = SAC("MlpPolicy", "Pendulum-v1", learning_starts=5, batch_size=4, **tiny()).learn(10)
    copy, _ = pickle.loads(pack_model(model).data)
    assert (copy.env, copy.replay_buffer, copy.actor.optimizer) == (None, None, None)
    assert None not in (model.env, model.replay_buffer, model.actor.optimizer)
    obs = np.ones(3, np.float32)
    assert copy.predict(obs, deterministic=True)[0] == model.predict(obs, deterministic=True)[0]


def actions_of(model, env_fn, first_step, steps, weights=None):
    model._total_timesteps = 1000
    run = Actor(env_fn, 0).play_steps(EXPLORE, pack_model(model), weights, first_step, steps)
    return np.array([step.actions[0] for step in run.steps()]).ravel()


def always(model, action):
    head = next(model.policy.children())
    *_, weight, bias = head.parameters()
    with th.no_grad():
        weight[:], bias[:] = 0, 0
        bias.view(-1, 3)[:, action] = 1


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_exploration_follows_the_schedule_at_the_runs_place_in_the_training(algorithm):
    model = algorithm("MlpPolicy", Counter(), learning_starts=0, exploration_final_eps=0, **tiny())
    model.exploration_schedule.end_fraction = 0.5
    always(model, 2)
    assert set(actions_of(model, Counter, 0, 50)) == {0, 1, 2}
    assert set(actions_of(model, Counter, 500, 50)) == {2}
    model.learning_starts = 525
    actions = actions_of(model, Counter, 500, 50)
    assert (set(actions[:25]), set(actions[25:])) == ({0, 1, 2}, {2})


def test_new_weights_are_used_and_leave_out_the_target_network():
    model, newer = (DQN("MlpPolicy", Counter(), exploration_final_eps=0, **tiny()) for _ in range(2))
    always(model, 2)
    always(newer, 1)
    weights = Weights.of(newer)
    assert {name.split(".")[0] for name in weights.arrays} == {"q_net"}
    assert set(actions_of(model, Counter, 500, 20, weights)) == {1}


def test_action_noise_is_added():
    env_fn = partial(Counter, 1, action_space=spaces.Box(-2, 2, (1,), np.float32))
    model = TD3("MlpPolicy", env_fn(), learning_starts=0, **tiny())
    with th.no_grad():
        for parameter in model.actor.parameters():
            parameter.zero_()
    assert not actions_of(model, env_fn, 0, 10).any()
    model.action_noise = NormalActionNoise(np.array([0.25]), np.array([0.0]))
    assert set(actions_of(model, env_fn, 0, 10)) == {0.5}


@pytest.mark.parametrize("algorithm", [SAC, TQC])
def test_state_dependent_noise_lasts_for_one_rollout(algorithm):
    def env_fn():
        env = Counter(None, action_space=spaces.Box(-2, 2, (1,), np.float32))
        return gym.wrappers.TransformObservation(env, np.ones_like, env.observation_space)

    model = algorithm("MlpPolicy", env_fn(), learning_starts=0, use_sde=True, train_freq=4, **tiny())
    rollouts = actions_of(model, env_fn, 0, 12).reshape(3, 4)
    assert (rollouts == rollouts[:, :1]).all()
    assert len(set(rollouts[:, 0])) == 3


def test_a_lost_life_is_not_a_game():
    actor = Actor(lambda: EpisodicLifeEnv(Lives()), 0)
    for game in range(2):
        _, run = actor.play_episodes(Job(0, (0,)), pack_model(None), game, 1, None)
        assert len(run.returns) == 1
        assert sum(step.dones[0] for step in run.steps()) == 3


def test_a_tensor_factory_is_given_the_workers_index():
    factory, *_ = VecEnv.create_factory(lambda index_col_worker: Counter(name=index_col_worker))
    (step,) = Actor(factory, 7).play_steps(Job(0, (0,)), pack_model(None), None, 0, 1).steps()
    assert step.obs.tolist() == [[7, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_fn": Counter()}, "each worker builds its own"),
        ({"n_workers": 0}, "n_workers must be at least 1"),
        ({"run_length": 2.5}, "run_length must be a whole number"),
        ({"max_restarts": -1}, "max_restarts must be at least 0"),
        ({"address": ""}, "HOST:PORT"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Workers(**{"env_fn": Counter, "n_workers": 1} | arguments)


def test_importing_the_adapter_does_not_import_ray():
    check = "import sys, replaybank.adapters.ray; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


@pytest.mark.parametrize(("n_envs", "step_by_step"), [(2, False), (2, True), (1, False)])
def test_a_compressed_buffer_takes_parcels_without_decoding_them(monkeypatch, n_envs, step_by_step):
    env = vector(Picture(6, shape=(24, 24, 1)), Picture(9, shape=(24, 24, 1)))
    collector, space = Collector(env, None), VecTransposeImage.transpose_space(env.observation_space)
    ours, theirs = (
        CompressedReplayBuffer(70, space, env.action_space, "cpu", n_envs, n_steps=3) for _ in range(2)
    )
    sinks = [open_sink(buffer, collector) for buffer in (ours, theirs)]
    collector.reset(0)
    for steps in (20, 50, 7):
        writer = ParcelWriter(collector, sinks[0].transposed)
        store((collector.step() for _ in range(steps)), [writer, sinks[1]])
        parcel = pickle.loads(pickle.dumps(Parcel(writer.parts, [])))
        arrived = list(parcel.steps())  # which decodes the last observation of each episode, for its info
        with monkeypatch.context() as patch:
            patch.setattr(_core.Reader, "read", None)
            store(arrived, sinks[:1]) if step_by_step else store_coded(parcel.parts, sinks[:1])
        assert_same_samples(ours, theirs)
        assert len(ours.bank.episodes) == len(theirs.bank.episodes)
