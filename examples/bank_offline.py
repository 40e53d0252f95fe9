"""Learn from stored play, then go on from a mixture of it and fresh play.

1. Play Catch at random, into a bank.
2. Keep the best tenth of the episodes.
3. Clone their behaviour, through a DataLoader with workers.
4. Go on with Q-learning, on batches that are half those episodes and half fresh play.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from replaybank import Bank, Mixture
from replaybank.adapters.torch import Transitions

CELLS, PIXELS, BALLS = 7, 4, 3


class Catch(gym.Env):
    """Three balls fall in turn. The paddle moves left or right, and each catch scores 1."""

    observation_space = gym.spaces.Box(0, 255, (1, CELLS * PIXELS, CELLS * PIXELS), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def draw(self):
        cells = np.zeros((1, CELLS, CELLS), np.uint8)
        cells[0, self.row, self.column], cells[0, -1, self.paddle] = 255, 160
        return cells.repeat(PIXELS, 1).repeat(PIXELS, 2)

    def drop(self):
        self.row, self.column = 0, self.np_random.integers(CELLS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle, self.balls = CELLS // 2, BALLS
        self.drop()
        return self.draw(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), CELLS - 1)
        caught = self.row == CELLS - 1 and self.column == self.paddle
        if self.row == CELLS - 1:
            self.balls -= 1
            self.drop()
        return self.draw(), float(caught), False, self.balls == 0, {}


class Network(nn.Module):
    """One number for each action: a logit while cloning, and a Q-value afterwards."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 4, PIXELS, stride=PIXELS),
            nn.Flatten(),
            nn.Linear(4 * CELLS * CELLS, 128),
            nn.ReLU(),
            nn.Linear(128, 3),
        )

    def forward(self, frames):
        return self.layers(torch.as_tensor(frames) / 255)


def play(env, bank, network=None, epsilon=1.0):
    """Add one episode to the bank."""
    (obs, _), done = env.reset(), False
    while not done:
        if env.np_random.random() < epsilon:
            action = env.action_space.sample()
        else:
            with torch.no_grad():
                action = int(network(obs[None]).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        bank.add(obs, action, reward, next_obs, terminated, truncated)
        obs, done = next_obs, terminated or truncated


def best_tenth(bank):
    """Scores tie, so episodes are ranked, and then named by the id of their first transition."""
    ranked = sorted((episode.total_reward, episode.id[0]) for episode in bank.episodes)
    chosen = {first for _, first in ranked[-max(len(ranked) // 10, 1) :]}
    return bank.select(lambda episode: episode.id[0] in chosen)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def clone(network, bank, epochs, workers):
    dataset, optimizer = Transitions(bank), torch.optim.Adam(network.parameters(), 1e-3)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(dataset, 128, shuffle=True, collate_fn=dataset.collate, **options)
    for _ in range(epochs):
        for batch in loader:
            descend(optimizer, nn.functional.cross_entropy(network(batch.obs), batch.action))


def improve(network, best, env, episodes, seed):
    fresh = Bank.for_env(env, 100_000, seed=seed)
    mixture = Mixture([best, fresh], [0.5, 0.5])
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for episode in range(episodes):
        play(env, fresh, network, epsilon=0.1)
        if episode % 10 == 0:
            target = copy.deepcopy(network)
        for _ in range(8):
            batch = mixture.sample(128, gamma=0.8)
            action, reward, discount = map(torch.as_tensor, (batch.action, batch.reward, batch.discount))
            with torch.no_grad():
                wanted = reward + discount * target(batch.next_obs).amax(1)
            values = network(batch.obs).gather(1, action[:, None])[:, 0]
            descend(optimizer, nn.functional.smooth_l1_loss(values, wanted))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--random-episodes", type=int, default=3_000)
    parser.add_argument("--epochs", type=int, default=10, help="of cloning")
    parser.add_argument("--workers", type=int, default=2, help="of the DataLoader")
    parser.add_argument("--fresh-episodes", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    env, network, scores = Catch(), Network(), {}
    env.reset(seed=args.seed)
    env.action_space.seed(args.seed)

    def report(stage, bank):
        scores[stage] = np.mean([episode.total_reward for episode in bank.episodes])
        print(f"{stage}: {scores[stage]:.2f} of {BALLS}, over {len(bank.episodes):,} episodes")

    def evaluate(stage):
        bank = Bank.for_env(env, 10_000)
        for _ in range(200):
            play(env, bank, network, epsilon=0)
        report(stage, bank)

    played = Bank.for_env(env, 1_000_000, seed=args.seed)
    for _ in range(args.random_episodes):
        play(env, played)
    report("random play", played)
    best = best_tenth(played)
    report("its best tenth", best)
    clone(network, best, args.epochs, args.workers)
    evaluate("after cloning")
    improve(network, best, env, args.fresh_episodes, args.seed)
    evaluate("after the mixture")
    return scores


if __name__ == "__main__":
    main()
