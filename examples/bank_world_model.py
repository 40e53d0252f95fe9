"""A small recurrent world model on colour frames, with its latent states kept in the Bank.

A batch has DreamerV3's shape: 16 sequences of 65 steps, which run on across episodes. The first step only
supplies the stored latent to start from. The latents of the other 64 are computed again and written back.
The model learns to predict the next frame, the reward and the episode's end from random play.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces, wrappers
from torch import nn
from torch.nn import functional

from replaybank import Bank

LATENT = 128


def make_env(name):
    env = wrappers.AddRenderObservation(gym.make(name, render_mode="rgb_array"))
    return wrappers.ResizeObservation(env, (64, 64))


def scaled(frames):
    return frames / 255 - 0.5


class WorldModel(nn.Module):
    """A step's latent sums up its episode so far, up to and including that step's frame."""

    def __init__(self, n_actions):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 8, stride=8),
            nn.ELU(),
            nn.Flatten(),
            nn.Linear(16 * 8 * 8, LATENT),
            nn.LayerNorm(LATENT),
        )
        self.actions = nn.Embedding(n_actions, 16)
        self.cell = nn.GRUCell(LATENT + 16, LATENT)
        self.dynamics = nn.Sequential(nn.Linear(LATENT + 16, LATENT), nn.LayerNorm(LATENT), nn.ELU())
        self.decoder = nn.Sequential(
            nn.Linear(LATENT, 16 * 8 * 8),
            nn.ELU(),
            nn.Unflatten(1, (16, 8, 8)),
            nn.ConvTranspose2d(16, 3, 8, stride=8),
        )
        self.reward_and_end = nn.Linear(LATENT, 2)

    def observe(self, latent, previous_action, frames, is_first):
        """The latent of each step, from the latent before them. The arrays are (batch, time, ...)."""
        seen = self.encoder(scaled(frames).flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, is_first.shape)
        goes_on = ~is_first[..., None]  # nothing carries over from one episode into the next
        inputs = torch.cat([seen, self.actions(previous_action) * goes_on], -1)
        latents = []
        for step_input, keep in zip(inputs.unbind(1), goes_on.unbind(1), strict=True):
            latent = self.cell(step_input, latent * keep)
            latents.append(latent)
        return torch.stack(latents, 1)

    def predict(self, latent, action):
        """The next frame, the reward, and the logit that the episode terminates."""
        hidden = self.dynamics(torch.cat([latent, self.actions(action)], -1))
        return self.decoder(hidden).permute(0, 2, 3, 1), *self.reward_and_end(hidden).unbind(-1)


def play(env, model, bank):
    """Add one episode of random actions, each step with the latent that the model has for it now."""
    obs, _ = env.reset()
    latent, action, is_first, done = torch.zeros(1, LATENT), 0, True, False
    while not done:
        with torch.no_grad():
            step = (torch.as_tensor(value)[None, None] for value in (action, obs, is_first))
            latent = model.observe(latent, *step)[:, 0]
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        bank.add(obs, action, reward, next_obs, terminated, truncated, latent=latent[0])
        obs, is_first, done = next_obs, False, terminated or truncated


def train(model, optimizer, bank, batch_size, length):
    """One update. Returns the squared error of a predicted frame."""
    batch = bank.sample_sequences(batch_size, length, cross_episodes=True)
    obs, action, reward, is_first, is_last, is_terminal = map(
        torch.from_numpy,
        (batch.obs, batch.action, batch.reward, batch.is_first, batch.is_last, batch.is_terminal),
    )
    start = torch.from_numpy(batch.fields["latent"][:, 0])
    latents = model.observe(start, action[:, :-1], obs[:, 1:], is_first[:, 1:])
    bank.update(batch.id[:, 1:], latent=latents)  # closing steps have the id -1, and are skipped

    # Each step predicts the one after it, except a closing step, which is followed by another episode.
    acted = ~is_last[:, :-1]
    before = torch.cat([start[:, None], latents[:, :-1]], 1)
    frame, earned, end = model.predict(before[acted], action[:, :-1][acted])
    frame_loss = functional.mse_loss(frame, scaled(obs[:, 1:][acted]), reduction="sum") / len(frame)
    reward_loss = functional.mse_loss(earned, reward[:, :-1][acted])
    end_loss = functional.binary_cross_entropy_with_logits(end, is_terminal[:, 1:][acted].float())

    optimizer.zero_grad()
    (frame_loss + reward_loss + end_loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 10)
    optimizer.step()
    return frame_loss.item()


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", help="one that renders, with discrete actions")
    parser.add_argument("--updates", type=int, default=400)
    parser.add_argument("--play-every", type=int, default=10, help="updates between new episodes")
    parser.add_argument("--learning-starts", type=int, default=1_000, help="steps to play first")
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=65)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    env = make_env(args.env)
    env.reset(seed=args.seed)
    env.action_space.seed(args.seed)

    fields = {"latent": spaces.Box(-1, 1, (LATENT,), np.float32)}
    bank = Bank.for_env(env, args.capacity, fields=fields, seed=args.seed)
    model = WorldModel(int(env.action_space.n))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    while len(bank) < min(args.learning_starts, bank.capacity):
        play(env, model, bank)
    losses = []
    for update in range(1, args.updates + 1):
        losses.append(train(model, optimizer, bank, args.batch_size, args.length))
        if update % args.play_every == 0:
            play(env, model, bank)
        if update == 1 or update % max(args.updates // 10, 1) == 0:
            print(f"update {update:,}: squared error of the next frame {np.mean(losses[-10:]):.1f}")

    env.close()
    return bank, losses


if __name__ == "__main__":
    main()
