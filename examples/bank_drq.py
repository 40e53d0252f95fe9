"""An agent in the style of DrQ-v2: continuous control from three stacked colour frames, with 3-step returns.

It learns to swing up Gymnasium's pendulum. The frames, networks and batches are small enough for a CPU;
DrQ-v2 itself has `--size 84 --batch-size 256`.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from torch import nn
from torch.nn import functional

from replaybank import Bank

FEATURES = 50


def make_env(name, size):
    """Actions run from -1 to 1 and are repeated. An observation has the shape (3, size, size, 3)."""
    env = wrappers.RescaleAction(gym.make(name, render_mode="rgb_array"), np.float32(-1), np.float32(1))
    env = wrappers.AddRenderObservation(wrappers.MaxAndSkipObservation(env, 4))
    env = wrappers.FrameStackObservation(wrappers.ResizeObservation(env, (size, size)), 3)
    return wrappers.RecordEpisodeStatistics(env, buffer_length=10)


def as_images(stacks):
    """From (batch, frame, height, width, colour) in uint8 to (batch, 9, height, width) in float32."""
    return 1 - torch.from_numpy(stacks).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255


def shifted(images):
    """Move each image at random by up to a twentieth of its size."""
    size = images.shape[-1]
    pad = max(size // 20, 1)
    crops = functional.pad(images, (pad,) * 4, "replicate").unfold(2, size, 1).unfold(3, size, 1)
    down, right = torch.randint(2 * pad + 1, (2, len(images)))
    return crops[torch.arange(len(images)), :, down, right]


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
    )


def values(critics, features, action):
    return torch.stack([critic(torch.cat([features, action], 1))[:, 0] for critic in critics])


class Agent:
    def __init__(self, size, n_actions):
        convolutions = nn.Sequential(
            nn.Conv2d(9, 16, 4, stride=2), nn.ReLU(), nn.Conv2d(16, 16, 3, stride=2), nn.ReLU(), nn.Flatten()
        )
        width = convolutions(torch.zeros(1, 9, size, size)).shape[1]
        self.encoder = nn.Sequential(
            convolutions, nn.Linear(width, FEATURES), nn.LayerNorm(FEATURES), nn.Tanh()
        )
        self.actor = nn.Sequential(mlp(FEATURES, n_actions), nn.Tanh())
        self.critics = nn.ModuleList(mlp(FEATURES + n_actions, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-3)
        self.critic_optimizer = torch.optim.Adam(
            [*self.encoder.parameters(), *self.critics.parameters()], 1e-3
        )

    @torch.no_grad()
    def act(self, obs, noise):
        action = self.actor(self.encoder(as_images(obs[None])))[0]
        return (action + noise * torch.randn_like(action)).clamp(-1, 1).numpy()

    def update(self, batch):
        """Returns the critics' loss."""
        action, reward, discount = map(torch.from_numpy, (batch.action, batch.reward, batch.discount))
        with torch.no_grad():
            # `reward` is the sum over three steps, and `next_obs` is the observation after them.
            following = self.encoder(shifted(as_images(batch.next_obs)))
            noise = (0.2 * torch.randn_like(action)).clamp(-0.3, 0.3)
            next_action = (self.actor(following) + noise).clamp(-1, 1)
            wanted = reward + discount * values(self.targets, following, next_action).amin(0)

        features = self.encoder(shifted(as_images(batch.obs)))
        loss = (values(self.critics, features, action) - wanted).square().mean()
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()

        features = features.detach()  # only the critics train the encoder
        self.actor_optimizer.zero_grad()
        (-values(self.critics, features, self.actor(features)).amin(0).mean()).backward()
        self.actor_optimizer.step()

        with torch.no_grad():
            for target, source in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(source, 0.02)
        return loss.item()


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1", help="one that renders, with continuous actions")
    parser.add_argument("--size", type=int, default=32, help="of a frame, in pixels")
    parser.add_argument("--steps", type=int, default=4_000)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--learning-starts", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--gamma", type=float, default=0.95)
    parser.add_argument("--reward-scale", type=float, default=0.02)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    env = make_env(args.env, args.size)
    agent = Agent(args.size, env.action_space.shape[0])
    # The bank sees that the observations are overlapping stacks, and stores each frame once.
    bank = Bank.for_env(env, args.capacity, seed=args.seed)
    losses = []

    obs, _ = env.reset(seed=args.seed)
    for step in range(1, args.steps + 1):
        action = agent.act(obs, noise=np.interp(step, [0, args.steps / 2], [1, 0.1]))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        bank.add(obs, action, args.reward_scale * reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs

        if step >= args.learning_starts:
            losses.append(agent.update(bank.sample(args.batch_size, n_steps=3, gamma=args.gamma)))
        if step % max(args.steps // 10, 1) == 0 and env.return_queue:
            print(f"step {step:,}: score {np.mean(env.return_queue):.0f}")

    env.close()
    return bank, losses


if __name__ == "__main__":
    main()
