"""Behaviour cloning from pixels, with two observations of history and chunks of actions.

A scripted expert balances CartPole. The policy sees only its frames, is scored on episodes that it has not
trained on, and then plays. It needs `pip install pygame-ce`.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from torch import nn

from replaybank import Bank

HISTORY, CHUNK = (-1, 0), 8  # one frame shows no speed; two do


def make_env():
    env = wrappers.AddRenderObservation(
        gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=100)
    )
    band = gym.spaces.Box(0, 255, (160, 320, 3), np.uint8)
    env = wrappers.TransformObservation(env, lambda frame: frame[160:320, 140:460], band)
    return wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (40, 80)))


def expert(env):
    position, speed, angle, spin = env.unwrapped.state
    return int(angle + 0.3 * spin + 0.01 * position + 0.03 * speed > 0)


def record(env, bank, episodes, rng):
    """The expert's action is stored. Now and then another is played, so that it shows how to recover."""
    for _ in range(episodes):
        obs, done = env.reset(seed=int(rng.integers(1 << 30)))[0], False
        while not done:
            action = expert(env)
            next_obs, reward, terminated, truncated, _ = env.step(
                action if rng.random() < 0.7 else 1 - action
            )
            bank.add(obs, action, reward, next_obs, terminated, truncated)
            obs, done = next_obs, terminated or truncated


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(len(HISTORY), 16, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 8 * 18, 128),
            nn.ReLU(),
            nn.Linear(128, CHUNK),
        )

    def forward(self, frames):
        """For each of the next actions, the logit of pushing right."""
        older, newer = (1 - frames / 255).unbind(1)
        return self.layers(torch.stack([newer, 4 * (newer - older)], 1))


def loss_and_accuracy(policy, view, batch_size):
    windows = view.sample_windows(batch_size, obs=HISTORY, action=range(CHUNK))
    logits = policy(windows.obs)
    losses = nn.functional.binary_cross_entropy_with_logits(logits, windows.action.float(), reduction="none")
    # Near an episode's end the chunk is padded, and the mask leaves those actions out.
    return losses[windows.action_mask].mean(), ((logits[:, 0] > 0) == windows.action[:, 0]).float().mean()


def play(env, policy, device, seed):
    obs, _ = env.reset(seed=seed)
    last, score, done = obs, 0, False  # as `pad="edge"` repeats an episode's first frame
    while not done:
        action = int(policy(torch.as_tensor(np.stack([last, obs])[None], device=device))[0, 0] > 0)
        last, (obs, reward, terminated, truncated, _) = obs, env.step(action)
        score, done = score + reward, terminated or truncated
    return score


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=150)
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    env = make_env()
    bank = Bank.for_env(env, 100_000, seed=0)
    record(env, bank, args.episodes, np.random.default_rng(0))
    training, validation = (view.on(args.device) for view in bank.split(0.2))

    policy, accuracies = Policy().to(args.device), []
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    for update in range(args.updates + 1):
        if update % max(args.updates // 4, 1) == 0:
            with torch.no_grad():
                accuracies.append(loss_and_accuracy(policy, validation, 512)[1].item())
                score = np.mean([play(env, policy, args.device, seed) for seed in range(3)])
            print(
                f"update {update:,}: {accuracies[-1]:.0%} of the validation actions right; score {score:.0f}"
            )
        optimizer.zero_grad()
        loss_and_accuracy(policy, training, 64)[0].backward()
        optimizer.step()
    return accuracies


if __name__ == "__main__":
    main()
