"""Driven step by step, an algorithm ends with the very weights that `learn()` gives it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import replaybank
from replaybank import StepAgent
from tests.scripted import Masked, Picture

STEPS = 70  # no multiple of a rollout, so the last one overshoots


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=14)  # ends both ways


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=9)


def bits():
    return BitFlippingEnv(4, continuous=True, max_steps=4)


def decaying(progress):
    return 1e-2 * (progress + 0.5)


def noise():
    return OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))


def build(algorithm, env, options):
    options = {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": [8]}} | options
    if algorithm in (DQN, SAC, TD3):
        options = {"buffer_size": 50, "learning_starts": 20, "batch_size": 8, "train_freq": 4} | options
    elif algorithm is not A2C:
        options = {"n_steps": 16, "batch_size": 8, "n_epochs": 2} | options
    if "action_noise" in options:
        options["action_noise"] = options["action_noise"]()
    model = algorithm(env=env, seed=0, learning_rate=decaying, **options)
    model.set_logger(Logger(None, [Log()]))
    return model


class Log(KVWriter):
    def __init__(self):
        self.entries = []

    def write(self, key_values, key_excluded, step=0):
        self.entries.append(
            {k: v for k, v in key_values.items() if k not in ("time/fps", "time/time_elapsed")}
        )


def assert_same(model, oracle, untrained):
    weights = oracle.policy.state_dict()
    torch.testing.assert_close(model.policy.state_dict(), weights, rtol=0, atol=0)
    assert any(not torch.equal(weights[name], untrained[name]) for name in weights)
    assert model.num_timesteps == oracle.num_timesteps


def weights_of(model):
    return {name: value.clone() for name, value in model.policy.state_dict().items()}


def drive(agent, env, flag_timeouts=True):
    obs, _ = env.reset(seed=0)
    while not agent.finished:
        masks = env.action_masks() if isinstance(env, Masked) else None
        obs, reward, terminated, truncated, info = env.step(agent.act(obs, action_masks=masks))
        agent.observe(obs, reward, terminated, truncated and flag_timeouts, info)
        if terminated or truncated:
            obs, _ = env.reset()
            if not flag_timeouts:
                agent.end_episode()


HER = {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}
LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 4, "net_arch": []}}
CASES = {
    "DQN": (DQN, cartpole, {"target_update_interval": 10, "exploration_fraction": 0.8}),
    "DQN, 3-step": (DQN, cartpole, {"n_steps": 3}),
    "DQN, channel-last images": (DQN, Picture, {}),
    "SAC": (SAC, pendulum, {}),
    "SAC, gSDE": (SAC, pendulum, {"use_sde": True, "sde_sample_freq": 3}),
    "SAC, HER": (SAC, bits, HER),
    "TD3, noise, by episode": (
        TD3,
        pendulum,
        {"action_noise": noise, "train_freq": (2, "episode"), "gradient_steps": -1},
    ),
    "PPO": (PPO, cartpole, {}),
    "PPO, gSDE": (PPO, pendulum, {"use_sde": True, "sde_sample_freq": 3}),
    "PPO, Dict": (PPO, bits, {"policy": "MultiInputPolicy"}),
    "A2C": (A2C, cartpole, {}),
    "A2C, continuous": (A2C, pendulum, {}),
    "MaskablePPO": (MaskablePPO, Masked, {}),
    "RecurrentPPO": (RecurrentPPO, pendulum, LSTM),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_and_logs(case):
    algorithm, make, options = CASES[case]
    logging = {"log_interval": 3} if algorithm is A2C else {}  # its default is 100
    oracle = build(algorithm, make(), options).learn(STEPS, **logging)
    model = build(algorithm, make(), options)
    untrained = weights_of(model)
    drive(StepAgent(model, STEPS, **logging), make())
    assert_same(model, oracle, untrained)
    ours, theirs = (each.logger.output_formats[0].entries for each in (model, oracle))
    assert len(ours) == len(theirs) > 0
    for entry, expected in zip(ours, theirs, strict=True):
        assert entry == pytest.approx(expected, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize(
    ("case", "argument", "name"),
    [
        ("DQN", "replay_buffer_class", "CompressedReplayBuffer"),
        ("DQN, channel-last images", "replay_buffer_class", "CompressedReplayBuffer"),
        ("SAC, HER", "replay_buffer_class", "CompressedHerReplayBuffer"),
        ("PPO", "rollout_buffer_class", "CompressedRolloutBuffer"),
    ],
)
def test_with_our_buffers(case, argument, name):
    algorithm, make, options = CASES[case]
    oracle = build(algorithm, make(), options).learn(STEPS)
    model = build(algorithm, make(), options | {argument: getattr(replaybank, name)})
    untrained = weights_of(model)
    drive(StepAgent(model, STEPS), make())
    assert_same(model, oracle, untrained)


@pytest.mark.parametrize(
    ("algorithm", "options"), [(A2C, {}), (SAC, {"n_steps": 3, "action_noise": noise}), (RecurrentPPO, LSTM)]
)
def test_end_episode_is_a_timeout_told_late(algorithm, options):
    oracle = build(algorithm, pendulum(), options).learn(STEPS)
    model = build(algorithm, pendulum(), options)
    untrained = weights_of(model)
    drive(StepAgent(model, STEPS), pendulum(), flag_timeouts=False)
    # Where a rollout ends on the cut, the same terms are summed in another order.
    torch.testing.assert_close(weights_of(model), weights_of(oracle), rtol=0, atol=1e-5)
    assert not all(map(torch.equal, weights_of(model).values(), untrained.values()))
    assert [episode["l"] for episode in model.ep_info_buffer] == [9] * len(oracle.ep_info_buffer)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("algorithm", "make"), [(DQN, cartpole), (SAC, pendulum), (PPO, cartpole)])
def test_a_batch_from_an_sb3_vector_environment(algorithm, make, normalize):
    def fresh():
        env = make_vec_env(make, 2)
        return build(
            algorithm,
            VecNormalize(env) if normalize else env,
            {"action_noise": noise} if algorithm is SAC else {},
        )

    oracle = fresh().learn(STEPS)
    model = fresh()
    untrained = weights_of(model)
    agent, env = StepAgent(model, STEPS), model.get_env()
    obs = env.reset()
    while not agent.finished:
        obs, rewards, dones, infos = env.step(agent.act(obs))
        agent.observe(obs, rewards, dones, False, infos)
    assert_same(model, oracle, untrained)


@pytest.mark.parametrize("algorithm", [DQN, A2C])
def test_a_batch_from_a_gymnasium_vector_environment(algorithm):
    oracle = build(algorithm, make_vec_env(cartpole, 2), {}).learn(STEPS)
    model = build(algorithm, make_vec_env(cartpole, 2), {})
    untrained = weights_of(model)
    agent = StepAgent(model, STEPS)
    env = gym.vector.SyncVectorEnv([cartpole] * 2, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
    obs, _ = env.reset(seed=0)
    while not agent.finished:
        obs, *results = env.step(agent.act(obs))
        agent.observe(obs, *results)
    assert_same(model, oracle, untrained)
