import importlib
import sys

import numpy as np
import pytest
from gymnasium import spaces
from mlpro.bf.math import Dimension, MSpace
from mlpro.bf.systems import Action, State
from mlpro.rl import Reward, SARSElement
from stable_baselines3 import A2C, DQN, SAC, HerReplayBuffer

from replaybank.adapters.mlpro import DummyEnv, VecExtractDictObs, WrPolicySB32MLPro
from tests.scripted import Goals, vector


def space(*dims):
    result = MSpace()
    for index, (base_set, *boundaries) in enumerate(dims):
        result.add_dim(Dimension(f"d{index}", base_set, p_boundaries=boundaries))
    return result


STATES = space(("R",), ("Z", 0, 9))
CHOICE = space(("Z", 0, 2))
FORCE = space(("R", -1, 3))


def wrap(model, actions=CHOICE, states=STATES, **options):
    return WrPolicySB32MLPro(model, 100, states, actions, p_logging=False, **options)


def unbuilt(algorithm, policy="MlpPolicy", **options):
    return algorithm(policy, None, _init_setup_model=False, seed=0, **options)


def test_spaces_convert():
    env = DummyEnv(STATES, FORCE)
    assert env.observation_space == spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 9]))
    assert env.action_space == spaces.Box(-1, 3, (1,))
    env = DummyEnv(CHOICE, space(("Z", -1, 1), ("N", 1, 4)))
    assert (env.observation_space, env.action_space) == (spaces.Discrete(3), spaces.MultiDiscrete([3, 4]))


def test_integer_actions_cover_mlpros_range():
    actions = space(("Z", -1, 1), ("N", 5, 6))
    policy = wrap(unbuilt(A2C), actions, CHOICE)
    chosen = {tuple(policy.compute_action(State(CHOICE)).get_sorted_values()) for _ in range(60)}
    assert chosen == {(a, b) for a in (-1, 0, 1) for b in (5, 6)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wrap(unbuilt(A2C), states=space(("DO",))), "observation space: dimension 'd0' has the base"),
        (lambda: wrap(unbuilt(A2C), space(("R",))), "action space: dimension 'd0' has no finite"),
        (lambda: wrap(unbuilt(A2C), space(("R", 0, 1), ("Z", 0, 1))), "'d1' is an integer among reals"),
        (lambda: wrap(unbuilt(A2C), space(("Z", 4))), r"boundaries \[4\]"),
        (lambda: wrap(unbuilt(A2C), space()), "no dimensions"),
        (lambda: wrap(unbuilt(DQN), FORCE), "DQN needs a Discrete"),
        (lambda: wrap(unbuilt(SAC)), "SAC needs a Box"),
        (lambda: wrap(unbuilt(SAC, replay_buffer_class=HerReplayBuffer), FORCE), "HER needs a goal"),
        (lambda: wrap(unbuilt(SAC), FORCE, p_desired_goals=[1, 2]), "MultiInputPolicy"),
        (lambda: wrap(unbuilt(SAC), FORCE, p_desired_goals=[1, 2, 3]), "has 3 values"),
        (lambda: wrap(unbuilt(A2C), p_num_envs=2), "steps one environment"),
        (lambda: wrap(A2C("MlpPolicy", DummyEnv(FORCE, CHOICE))), "has 2 dimensions"),
        (lambda: wrap(A2C("MlpPolicy", DummyEnv(STATES, FORCE))), "The model acts in"),
    ],
)
def test_what_cannot_work_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_an_action_that_is_not_ours_is_refused():
    policy, state = wrap(unbuilt(A2C)), State(STATES)
    other = (policy.compute_action(state).get_sorted_values() + 1) % 3
    with pytest.raises(RuntimeError, match="not the one"):
        policy.adapt(p_sars_elem=SARSElement(state, Action(0, CHOICE, other), Reward(), state))


def test_each_agent_takes_its_own_reward():
    policy, state = wrap(unbuilt(DQN, buffer_size=10)), State(STATES)
    reward = Reward(Reward.C_TYPE_EVERY_AGENT)
    reward.add_agent_reward("another", 1.0)
    reward.add_agent_reward(policy.get_id(), 2.0)
    policy.adapt(p_sars_elem=SARSElement(state, policy.compute_action(state), reward, state))
    assert policy.sb3.replay_buffer.rewards[0, 0] == 2


def test_goal_reward():
    rewards = DummyEnv().compute_reward(np.array([[1, 2], [1, 3]]), np.array([[1, 2], [1, 2]]), None)
    assert rewards.tolist() == [0, -1] and rewards.dtype == np.float32
    assert DummyEnv().compute_reward([1, 2], [1, 3], {}) == -1
    pictures = DummyEnv(spaces.Dict({"desired_goal": spaces.Box(0, 1, (2, 2))}))
    assert pictures.compute_reward([np.eye(2), np.ones((2, 2))], [np.eye(2)] * 2, None).tolist() == [0, -1]


def test_dummy_env_seeds_its_spaces_and_cannot_be_learnt_on():
    env = DummyEnv(STATES, FORCE)
    samples = [env.seed(3) and env.action_space.sample() for _ in range(2)]
    assert samples[0] == samples[1]
    with pytest.raises(RuntimeError, match="only holds spaces"):
        A2C("MlpPolicy", env).learn(5)


def test_one_key_is_extracted_from_terminal_observations_too():
    env = VecExtractDictObs(vector(Goals(1)))
    assert env.observation_space.shape == (3,)
    assert env.reset().tolist() == [[0, 0, 0]]
    obs, _, _, infos = env.step([0])
    assert (obs.tolist(), infos[0]["terminal_observation"].tolist()) == ([[0, 1, 0]], [0, 0, 1])
    with pytest.raises(ValueError, match="no entry 'pixels'"):
        VecExtractDictObs(vector(Goals()), key="pixels")


def test_a_missing_mlpro_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlpro.rl", None)
    monkeypatch.delitem(sys.modules, "replaybank.adapters.mlpro")
    with pytest.raises(ModuleNotFoundError, match=r"replaybank\[mlpro\]"):
        importlib.import_module("replaybank.adapters.mlpro")
