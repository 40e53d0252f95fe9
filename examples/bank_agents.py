"""Q-learning for several agents that share one network, from a PettingZoo game and a ParallelBank.

In mpe2's simple_spread, three agents have to cover three landmarks, and not collide. Each one learns from its
own observation and reward. It needs torch and mpe2.
"""

import argparse
import copy

import numpy as np
import torch
from mpe2 import simple_spread_v4
from torch import nn

from replaybank.adapters.pettingzoo import ParallelBank


def stacked(by_agent, agents):
    """A batch's dict, with the agents on the second axis, as in its rewards."""
    return torch.as_tensor(np.stack([by_agent[agent] for agent in agents], 1))


def td_loss(q, target, batch, agents):
    obs, action, next_obs = (stacked(part, agents) for part in (batch.obs, batch.action, batch.next_obs))
    with torch.no_grad():
        next_value = target(next_obs).gather(2, q(next_obs).argmax(2, keepdim=True))[..., 0]
        # Each agent has its own reward, and its own discount, which is 0 once it has terminated.
        wanted = torch.as_tensor(batch.reward) + torch.as_tensor(batch.discount) * next_value
    alive = torch.as_tensor(batch.fields["alive"])
    return nn.functional.smooth_l1_loss(q(obs).gather(2, action[..., None])[..., 0][alive], wanted[alive])


def choose(q, obs, agents, epsilon, rng):
    with torch.no_grad():
        values = q(torch.as_tensor(np.stack([obs[agent] for agent in agents]))).numpy()
    at_random = rng.integers(values.shape[1], size=len(agents))
    actions = np.where(rng.random(len(agents)) < epsilon, at_random, values.argmax(1))
    return dict(zip(agents, actions.tolist(), strict=True))


def score(q, epsilon, episodes):
    """An agent's mean return, on the same starts at each call."""
    env = simple_spread_v4.parallel_env()
    rng = np.random.default_rng(0)
    total = 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=1_000_000 + episode)
        while env.agents:
            obs, rewards, *_ = env.step(choose(q, obs, env.agents, epsilon, rng))
            total += sum(rewards.values())
    return total / episodes / len(env.possible_agents)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000, help="joint steps")
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--learning-starts", type=int, default=2_000)
    parser.add_argument("--update-every", type=int, default=4, help="steps between updates")
    parser.add_argument("--target-every", type=int, default=400, help="steps between target updates")
    parser.add_argument("--eval-episodes", type=int, default=100)
    parser.add_argument("--gamma", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)

    env = simple_spread_v4.parallel_env()
    bank = ParallelBank(env, args.capacity, gamma=args.gamma, seed=args.seed)
    agents = bank.possible_agents

    inputs = env.observation_space(agents[0]).shape[0]
    n_actions = int(env.action_space(agents[0]).n)
    q = nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, n_actions)
    )
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), 1e-3)
    losses = []

    obs, _ = env.reset(seed=args.seed)
    for step in range(1, args.steps + 1):
        epsilon = np.interp(step - args.learning_starts, [0, args.steps / 2], [1, 0.05])
        actions = choose(q, obs, env.agents, epsilon, rng)
        next_obs, rewards, terminations, truncations, infos = env.step(actions)
        bank.add(obs, actions, rewards, next_obs, terminations, truncations, infos)
        obs = next_obs if env.agents else env.reset()[0]

        if step >= args.learning_starts and step % args.update_every == 0:
            loss = td_loss(q, target, bank.sample(128, n_steps=3), agents)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if step % args.target_every == 0:
            target.load_state_dict(q.state_dict())
        if step % max(args.steps // 10, 1) == 0 and bank.episodes:
            returns = [episode.total_reward for episode in bank.episodes[-100:]]
            print(f"step {step:,}: return {np.mean(returns):.1f}")

    learned = score(q, 0, args.eval_episodes)
    print(f"return {learned:.1f}; a random policy's is {score(q, 1, args.eval_episodes):.1f}")
    return bank, losses


if __name__ == "__main__":
    main()
