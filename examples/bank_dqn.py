"""DQN in plain PyTorch, from a Gymnasium vector and a Bank.

By default it plays Pong, which takes millions of steps to learn. This learns FrozenLake from its pixels:

    python examples/bank_dqn.py --env FrozenLake-v1 --steps 10000 --learning-starts 2000 \
        --target-every 400 --learning-rate 5e-4 --gamma 0.9
"""

import argparse
import copy

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from torch import nn

from replaybank import Bank

gym.register_envs(ale_py)


def make_env(name):
    """An environment whose observation is its last four frames, grey and 84 by 84."""
    if name.startswith("ALE/"):
        env = wrappers.AtariPreprocessing(gym.make(name, frameskip=1))
    else:
        options = {"is_slippery": False} if name.startswith("FrozenLake") else {}
        env = wrappers.AddRenderObservation(gym.make(name, render_mode="rgb_array", **options))
        env = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (84, 84)))
    return wrappers.FrameStackObservation(env, 4)


class QNetwork(nn.Module):
    def __init__(self, n_actions):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 32, 5, stride=5),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 4 * 4, 256),
            nn.LayerNorm(256),
            nn.ReLU(),
            nn.Linear(256, n_actions),
        )

    def forward(self, frames):
        return self.layers(frames / 255)


def td_loss(q, target, batch, device):
    obs, action, reward, next_obs, discount = (
        torch.as_tensor(array, device=device)
        for array in (batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount)
    )
    with torch.no_grad():
        # `discount` is 0 where the episode terminated, so there is no mask to apply.
        wanted = reward + discount * target(next_obs).amax(1)
    return nn.functional.smooth_l1_loss(q(obs).gather(1, action[:, None])[:, 0], wanted)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--env", default="ALE/Pong-v5", help="an ALE/ id, or an environment that renders")
    parser.add_argument("--n-envs", type=int, default=4, help="there is one update for each step of them all")
    parser.add_argument("--steps", type=int, default=5_000_000, help="over all environments")
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--learning-starts", type=int, default=20_000)
    parser.add_argument("--target-every", type=int, default=8_000, help="steps between target updates")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--n-steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)

    envs = gym.vector.SyncVectorEnv([lambda: make_env(args.env)] * args.n_envs)
    envs = wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=50)
    bank = Bank.for_env(envs, args.capacity, seed=args.seed)

    n_actions = int(envs.single_action_space.n)
    q = QNetwork(n_actions).to(args.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate)
    losses = []

    obs, _ = envs.reset(seed=args.seed)
    for step in range(args.n_envs, args.steps + 1, args.n_envs):
        epsilon = np.interp(step - args.learning_starts, [0, args.steps / 4], [1, 0.02])
        with torch.no_grad():
            best = q(torch.as_tensor(obs, device=args.device)).argmax(1).cpu().numpy()
        action = np.where(rng.random(args.n_envs) < epsilon, rng.integers(n_actions, size=args.n_envs), best)

        next_obs, reward, terminated, truncated, info = envs.step(action)
        # The step after an episode's end only resets that environment. The bank knows, and leaves it out.
        bank.add(obs, action, np.sign(reward), next_obs, terminated, truncated, info)
        obs = next_obs

        if step >= args.learning_starts:
            loss = td_loss(q, target, bank.sample(32, n_steps=args.n_steps, gamma=args.gamma), args.device)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if step % args.target_every < args.n_envs:
            target.load_state_dict(q.state_dict())
        if step % max(args.steps // 10, 1) < args.n_envs and envs.return_queue:
            score, megabytes = np.mean(envs.return_queue), bank.nbytes / 1e6
            print(f"step {step:,}: score {score:.2f}, {len(bank):,} transitions in {megabytes:.1f} MB")

    envs.close()
    return bank, losses


if __name__ == "__main__":
    main()
