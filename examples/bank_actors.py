"""Distributed DQN on Atari: actor processes compress their own steps, and one learner trains on them.

Each actor sends chunks through a plain queue, with its TD errors as priorities. Most games take millions of
steps to learn. This one takes a few minutes:

    python examples/bank_actors.py --env ALE/Freeway-v5 --steps 140000
"""

import argparse
import copy
import multiprocessing
import queue

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from torch import nn

from replaybank import Bank

gym.register_envs(ale_py)
GAMMA = 0.99


def make_env(name):
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(gym.make(name, frameskip=1)), 4)


class QNetwork(nn.Module):
    def __init__(self, n_actions):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 16, 5, stride=5),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 128),
            nn.LayerNorm(128),
            nn.ReLU(),
            nn.Linear(128, n_actions),
        )

    def forward(self, frames):
        return self.layers(torch.as_tensor(frames) / 255)


@torch.no_grad()
def act(index, args, recorder, q, chunks):
    """Play without end. `q` is in shared memory, so it always has the learner's weights."""
    torch.set_num_threads(1)
    env, rng = make_env(args.env), np.random.default_rng([args.seed, index])
    epsilon = 0.4 ** (1 + 3 * index / max(args.actors - 1, 1))
    obs, _ = env.reset(seed=args.seed + index)
    values, score, scores, played = q(obs[None])[0], 0.0, [], 0
    while True:
        warming_up = (played := played + 1) * args.actors < args.learning_starts
        if warming_up or rng.random() < epsilon:
            if played % 8 == 1 or not warming_up:  # holding an action for a while explores further
                action = int(rng.integers(len(values)))
        else:
            action = int(values.argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        next_values = q(next_obs[None])[0]
        error = np.sign(reward) + GAMMA * (not terminated) * next_values.max() - values[action]
        recorder.add(obs, action, np.sign(reward), next_obs, terminated, truncated, priority=error.abs())
        obs, values, score = next_obs, next_values, score + reward
        if terminated or truncated:
            scores.append(score)
            obs, score = env.reset()[0], 0.0
            values = q(obs[None])[0]
        if len(recorder) == args.chunk_steps:
            chunks.put((recorder.take(), scores))  # it waits here if the learner falls behind
            scores = []


def train(bank, q, target, optimizer):
    batch = bank.sample(32, n_steps=5, gamma=GAMMA, normalize="batch")
    with torch.no_grad():
        wanted = torch.as_tensor(batch.reward) + torch.as_tensor(batch.discount) * target(
            batch.next_obs
        ).amax(1)
    errors = q(batch.obs).gather(1, torch.as_tensor(batch.action)[:, None])[:, 0] - wanted
    optimizer.zero_grad()
    (torch.as_tensor(batch.weight) * errors**2).mean().backward()
    optimizer.step()
    bank.update_priorities(batch.id, errors.abs())


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--env", default="ALE/Pong-v5")
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5_000_000, help="over all actors")
    parser.add_argument("--chunk-steps", type=int, default=256)
    parser.add_argument("--learning-starts", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    env = make_env(args.env)
    bank = Bank.for_env(env, 1_000_000, prioritized=True, seed=args.seed)
    q = QNetwork(int(env.action_space.n)).share_memory()
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 2.5e-4)

    context = multiprocessing.get_context("spawn")
    chunks = context.Queue(args.actors)
    actors = [
        context.Process(target=act, args=(index, args, bank.recorder(), q, chunks), daemon=True)
        for index in range(args.actors)
    ]
    for actor in actors:
        actor.start()
    steps = updates = 0
    try:
        while steps < args.steps:
            try:
                chunk, scores = chunks.get(timeout=5)
            except queue.Empty:
                if not all(actor.is_alive() for actor in actors):
                    raise RuntimeError("An actor has died. Its error is above.") from None
                continue
            steps += len(bank.add_chunk(chunk))
            for score in scores:
                print(
                    f"step {steps:,}: score {score:g}, with {bank.nbytes / 1e6:.1f} MB in the bank",
                    flush=True,
                )
            while updates < (steps - args.learning_starts) / 8:
                train(bank, q, target, optimizer)
                if (updates := updates + 1) % 250 == 0:
                    target.load_state_dict(q.state_dict())
    finally:
        for actor in actors:
            actor.terminate()
    print(f"{len(bank):,} transitions, {len(bank.episodes)} whole episodes, {updates:,} updates")


if __name__ == "__main__":
    main()
