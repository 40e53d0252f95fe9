"""Whatever fills a buffer, its bank gives the actions that the environment took."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC

from replaybank import CompressedReplayBuffer, StepAgent, eval_model
from tests.scripted import Constant, Counter

TORQUE = spaces.Box(-2, 2, (1,))


def buffer_for(env, **options):
    return CompressedReplayBuffer(9, env.observation_space, env.action_space, **options)


@pytest.mark.parametrize(
    ("space", "scaled", "action", "stored"),
    [
        (TORQUE, None, [1.5], [0.75]),
        (TORQUE, False, [1.5], [1.5]),
        (spaces.Box(0, 5, (1,), int), None, [3], [3]),
        (spaces.Box(np.float32([0, 3]), np.float32([4, 3])), None, [3.0, 3.0], [0.5, -1]),
    ],
)
def test_collection(space, scaled, action, stored):
    env = Counter(action_space=space)
    buffer = buffer_for(env, scaled_actions=scaled)
    eval_model(1, env, Constant(np.array(action, space.dtype)), buffer=buffer)
    assert buffer.actions[0, 0].tolist() == stored
    assert buffer.bank.sample(1).action[0].tolist() == action


def test_a_buffer_with_other_bounds_is_refused():
    buffer = buffer_for(Counter(action_space=spaces.Box(-3, 3, (1,))))
    with pytest.raises(ValueError, match="action space"):
        eval_model(1, Counter(action_space=TORQUE), None, buffer=buffer)
    assert buffer.scaled_actions is None


def test_a_step_agent_on_a_buffer_that_was_assigned():
    env = gym.make("Pendulum-v1")
    model = SAC("MlpPolicy", env, buffer_size=9, policy_kwargs={"net_arch": [4]}, seed=0)
    model.replay_buffer = buffer_for(env)
    agent = StepAgent(model)
    action = agent.act(env.reset(seed=0)[0])
    agent.observe(*env.step(action))
    assert model.replay_buffer.bank.sample(1).action[0].tolist() == action.tolist()
