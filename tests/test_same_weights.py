"""From one seed, training on our buffers ends with the very weights that training on SB3's does."""

from itertools import product

import pytest
import torch as th
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

import replaybank
from replaybank.storage.array_view import ObservationView
from tests.algorithms.pixels import build, chase, weights

OFF_POLICY = [DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ]
ON_POLICY = [PPO, A2C, TRPO, MaskablePPO, RecurrentPPO]
CONTINUOUS = (SAC, TD3, TQC, CrossQ)
WRAPS = 100  # steps, in a ring of 36
dqn_and_sac = pytest.mark.parametrize("algorithm", [DQN, SAC])


def off_policy(algorithm, ours, n_envs=1, keyed=False, normalize=False, **kwargs):
    env = chase(n_envs, continuous=issubclass(algorithm, CONTINUOUS), keyed=keyed)
    if normalize:
        env = VecNormalize(env, norm_obs_keys=["achieved_goal", "desired_goal"] if keyed else None)
        kwargs["policy_kwargs"] = {"normalize_images": False}
    settings = {"buffer_size": 36, "learning_starts": 16, "batch_size": 8, "train_freq": 4, "gamma": 0.9}
    if ours:
        cls = replaybank.CompressedDictReplayBuffer if keyed else replaybank.CompressedReplayBuffer
        settings["replay_buffer_class"] = cls
    return build(algorithm, env, **settings | kwargs)


def on_policy(algorithm, ours, keyed=False):
    env, settings = chase(2, keyed=keyed), {"n_steps": 12}
    if algorithm is not A2C:
        settings |= {"batch_size": 8, "n_critic_updates" if algorithm is TRPO else "n_epochs": 2}
    if algorithm is RecurrentPPO:
        model = build(algorithm, env, {"lstm_hidden_size": 4}, **settings)
        return replaybank.compress_rollouts(model) if ours else model
    if ours:
        name = f"Compressed{'Maskable' * (algorithm is MaskablePPO)}{'Dict' * keyed}RolloutBuffer"
        settings["rollout_buffer_class"] = getattr(replaybank, name)
    return build(algorithm, env, **settings)


def is_compressed(model):
    stored = (getattr(model, "replay_buffer", None) or model.rollout_buffer).observations
    return isinstance(stored["observation"] if isinstance(stored, dict) else stored, ObservationView)


def assert_same_weights(make, train):
    """`make(ours)` builds a model. `train(model)` gives the trained one."""
    results = []
    for ours in (False, True):
        model = make(ours)
        before = weights(model)
        model = train(model)
        assert is_compressed(model) == ours
        assert not th.equal(weights(model), before)
        results.append(weights(model))
    assert th.equal(*results), "the weights differ"


@pytest.mark.parametrize(
    ("algorithm", "keyed"),
    # CrossQ has no policy for Dict observations.
    [case for case in product(OFF_POLICY + ON_POLICY, [False, True]) if case != (CrossQ, True)],
)
def test_every_algorithm(algorithm, keyed):
    make = off_policy if algorithm in OFF_POLICY else on_policy
    assert_same_weights(lambda ours: make(algorithm, ours, keyed=keyed), lambda model: model.learn(72))


@pytest.mark.parametrize("algorithm", OFF_POLICY + ON_POLICY)
def test_one_wrong_pixel_would_be_noticed(algorithm):
    def make(ours):
        model = (off_policy if algorithm in OFF_POLICY else on_policy)(algorithm, ours)
        buffer = model.replay_buffer if algorithm in OFF_POLICY else model.rollout_buffer
        add = buffer.add

        def add_wrong(obs, *args, **kwargs):
            obs = obs.copy()
            obs[:, 0, 0, 0] ^= ours
            add(obs, *args, **kwargs)

        buffer.add = add_wrong
        return model

    with pytest.raises(AssertionError, match="the weights differ"):
        assert_same_weights(make, lambda model: model.learn(24))


@pytest.mark.parametrize("keyed", [False, True], ids=["image", "dict"])
@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO, RecurrentPPO])
def test_on_policy_after_loading(algorithm, keyed, tmp_path):
    def train(model):
        model.learn(24).save(tmp_path / "model")
        loaded = algorithm.load(tmp_path / "model", chase(2, keyed=keyed))
        if algorithm is RecurrentPPO and is_compressed(model):
            replaybank.compress_rollouts(loaded)
        assert not th.equal(weights(loaded.learn(24)), weights(model))
        return loaded

    assert_same_weights(lambda ours: on_policy(algorithm, ours, keyed), train)


FRUGAL = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
SETTINGS = {
    "plain": {},
    "optimize_memory_usage": FRUGAL,
    "normalized": {"normalize": True},
    "normalized dict": {"normalize": True, "keyed": True},
    "3 envs": {"n_envs": 3},
    "3 envs, normalized, optimize_memory_usage": {"n_envs": 3, "normalize": True} | FRUGAL,
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


@dqn_and_sac
@each_setting
@pytest.mark.parametrize("steps", [24, WRAPS])
def test_before_and_after_the_ring_wraps(algorithm, settings, steps):
    def train(model):
        assert model.learn(steps).replay_buffer.full == (steps == WRAPS)
        return model

    assert_same_weights(lambda ours: off_policy(algorithm, ours, **settings), train)


@dqn_and_sac
@each_setting
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_two_calls_of_learn(algorithm, settings):
    assert_same_weights(
        lambda ours: off_policy(algorithm, ours, **settings), lambda model: model.learn(44).learn(44)
    )


def resumed(model, folder):
    model.learn(52).save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    # After a reset, SB3's `optimize_memory_usage` gives the step before it a wrong next observation, and ours
    # gives the true one. So with that option the episode goes on.
    loaded = type(model).load(folder / "model", model.get_env(), force_reset=not model.optimize_memory_usage)
    loaded.load_replay_buffer(folder / "buffer")
    assert loaded.replay_buffer.full
    assert not th.equal(weights(loaded.learn(24, reset_num_timesteps=False)), weights(model))
    return loaded


@dqn_and_sac
@each_setting
def test_across_saving_and_loading(algorithm, settings, tmp_path):
    assert_same_weights(
        lambda ours: off_policy(algorithm, ours, **settings), lambda model: resumed(model, tmp_path)
    )


@dqn_and_sac
@pytest.mark.parametrize("settings", [{}, {"n_envs": 3}, {"normalize": True}], ids=str)
def test_three_step_returns(algorithm, settings):
    def make(ours):
        if ours:
            return off_policy(algorithm, True, replay_buffer_kwargs={"n_steps": 3, "gamma": 0.9}, **settings)
        model = off_policy(algorithm, False, n_steps=3, **settings)
        assert type(model.replay_buffer) is NStepReplayBuffer
        return model

    assert_same_weights(make, lambda model: model.learn(WRAPS))
    one_step = weights(off_policy(algorithm, True, **settings).learn(WRAPS))
    assert not th.equal(weights(make(True).learn(WRAPS)), one_step)


@dqn_and_sac
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_her(algorithm, strategy, tmp_path):
    def make(ours):
        cls = replaybank.CompressedHerReplayBuffer if ours else HerReplayBuffer
        her = {"replay_buffer_class": cls, "replay_buffer_kwargs": {"goal_selection_strategy": strategy}}
        return off_policy(algorithm, ours, n_envs=2, keyed=True, **her)

    assert_same_weights(make, lambda model: resumed(model, tmp_path))


def test_dqn_on_atari():
    def make(ours):
        env = replaybank.make_env("BreakoutNoFrameskip-v4", 1, seed=0)
        settings = {"buffer_size": 100, "learning_starts": 80, "batch_size": 8, "train_freq": 10}
        cls = replaybank.CompressedReplayBuffer if ours else None
        return DQN("CnnPolicy", env, replay_buffer_class=cls, seed=0, device="cpu", **settings)

    def train(model):
        assert model.learn(160).replay_buffer.dones.any()
        model.get_env().close()
        return model

    assert_same_weights(make, train)
