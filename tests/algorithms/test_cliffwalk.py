"""The Blind Cliffwalk of Schaul et al. (2016): one rewarded transition hides among hundreds of failures."""

from itertools import product

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger

from replaybank import PrioritizedDQN
from tests.scripted import Counter

STATES, GAMMA = 7, 1 - 1 / 7
RIGHT = np.arange(STATES) % 2  # the action that leads on; the other ends the episode


def every_walk():
    """The transitions of all 2 ** STATES sequences of actions, each played until it ends."""
    for actions in product((0, 1), repeat=STATES):
        for state, action in enumerate(actions):
            right, last = action == RIGHT[state], state == STATES - 1
            yield state, min(state + 1, STATES - 1), action, float(right and last), last or not right
            if not right:
                break


def updates_to_converge(algorithm, seed, limit, **kwargs):
    """Tabular Q-learning, one transition at a time, until the mean squared error is below 1e-3."""
    env = Counter(action_space=spaces.Discrete(2))
    env.observation_space = spaces.Discrete(STATES)
    linear = {"net_arch": [], "optimizer_class": th.optim.SGD}
    model = algorithm("MlpPolicy", env, 0.25, 1000, gamma=GAMMA, policy_kwargs=linear, seed=seed, **kwargs)
    model.set_logger(Logger(None, []))
    table = model.q_net.q_net[0]
    table.bias.requires_grad_(False).zero_()
    th.nn.init.normal_(table.weight, 0, 0.1)
    model.q_net_target.q_net = model.q_net.q_net
    for transition in every_walk():
        model.replay_buffer.add(*(np.array([value]) for value in transition), [{}])
    true = th.zeros(2, STATES)
    true[RIGHT, np.arange(STATES)] = GAMMA ** th.arange(STATES - 1.0, -1, -1)
    while (table.weight - true).square().mean() >= 1e-3 and model._n_updates < limit:
        model.train(gradient_steps=20, batch_size=1)
    return model._n_updates


def test_priorities_need_far_fewer_updates_than_uniform_replay():
    # As in the paper, errors are used as they are, with no importance weights.
    proportional = {"alpha": 1.0, "beta": 0.0}
    for seed in range(2):
        ours = updates_to_converge(PrioritizedDQN, seed, 1000, replay_buffer_kwargs=proportional)
        assert ours < 1000
        assert updates_to_converge(DQN, seed, limit=3 * ours) == 3 * ours  # still not there
