"""Goal-conditioned Q-learning with hindsight goals, from pixels and with no reward from the environment.

The agent wanders over FrozenLake at random. Any frame that it saw later in an episode is a goal that it
reached. It is then shown a picture of a square, and has to walk there. It needs `pip install pygame-ce`.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from torch import nn

from replaybank import Bank

GAMMA, SIZE = 0.8, 32


def make_env():
    env = gym.make("FrozenLake-v1", is_slippery=False, render_mode="rgb_array", max_episode_steps=30)
    env = wrappers.AddRenderObservation(env, render_only=False, render_key="frame", obs_key="square")
    space = gym.spaces.Dict(
        frame=gym.spaces.Box(0, 255, (3, SIZE, SIZE), np.uint8), square=gym.spaces.Discrete(16)
    )

    def shrink(obs):
        return obs | {"frame": obs["frame"][4::8, 4::8].transpose(2, 0, 1)}

    return wrappers.TransformObservation(env, shrink, space)


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(
            nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(256, 64), nn.LayerNorm(64)
        )
        self.head = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 4))

    def forward(self, frames, goals):
        seen = [self.eye(torch.as_tensor(each) / 255 - 0.8) for each in (frames, goals)]
        return self.head(torch.cat(seen, 1))


def wander(env, bank, steps, rng):
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        action = rng.integers(4)
        next_obs, _, terminated, truncated, _ = env.step(action)
        bank.add(obs, action, 0.0, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs


def td_loss(bank, q, target):
    batch = bank.sample(128, gamma=GAMMA)
    # Half of the goals were reached later in the same episode. The rest are from anywhere, so some are not.
    goals = bank.get(np.concatenate([bank.future(batch.id[:64]), bank.sample(64).id])).next_obs
    reached = torch.as_tensor(batch.next_obs["square"] == goals["square"])  # the network sees only frames
    with torch.no_grad():
        later = torch.as_tensor(batch.discount) * target(batch.next_obs["frame"], goals["frame"]).amax(1)
    values = q(batch.obs["frame"], goals["frame"]).gather(1, torch.as_tensor(batch.action)[:, None])[:, 0]
    return nn.functional.mse_loss(values, torch.where(reached, 1.0, later))


@torch.no_grad()
def reaches(env, q, frame, square):
    obs, _ = env.reset()
    for _ in range(8):
        obs, _, terminated, _, _ = env.step(int(q(obs["frame"][None].copy(), frame[None]).argmax()))
        if obs["square"] == square or terminated:
            break
    return obs["square"] == square


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--updates", type=int, default=3000)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    env = make_env()
    bank = Bank.for_env(env, args.steps, seed=0)
    wander(env, bank, args.steps, np.random.default_rng(0))
    seen = bank.get(bank.ids).next_obs
    goals = dict(zip(seen["square"], seen["frame"], strict=True))

    q, reached = QNetwork(), []
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)
    for update in range(args.updates + 1):
        if update % max(args.updates // 4, 1) == 0:
            reached.append(sum(reaches(env, q, frame, square) for square, frame in goals.items()))
            print(f"update {update:,}: it reaches {reached[-1]} of {len(goals)} squares")
        optimizer.zero_grad()
        td_loss(bank, q, target).backward()
        optimizer.step()
        if update % 50 == 0:
            target.load_state_dict(q.state_dict())
    return reached


if __name__ == "__main__":
    main()
