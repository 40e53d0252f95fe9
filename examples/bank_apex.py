"""Ape-X on Atari: actors and learners on Ray share one bank, and the learners average their gradients.

Each learner samples its own shard. The rate limit keeps the samples at a fixed ratio to the actors' steps.
Most games take millions of steps to learn. This one takes a few minutes:

    python examples/bank_apex.py --env ALE/Freeway-v5 --steps 100000 --min-size 5000
"""

import argparse
import copy
import os
import socket
import tempfile
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import ray
import torch
from gymnasium import wrappers
from torch import distributed, nn

from replaybank import Bank
from replaybank.adapters.ray import SharedBank

GAMMA = 0.99
BATCH_SIZE = 32  # for each learner


def make_env(name):
    gym.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(gym.make(name, frameskip=1)), 4)


def make_network(n_actions):
    return nn.Sequential(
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


def values_of(network, frames):
    return network(torch.as_tensor(frames) / 255)


@ray.remote(num_cpus=0)
class Board:
    """The newest weights, as NumPy arrays."""

    weights = None

    def post(self, weights):
        self.weights = weights

    def read(self):
        return self.weights


@ray.remote(num_cpus=0, max_retries=0)
def act(index, args, writer, board):
    """Play without end, and give each step its TD error as its first priority."""
    torch.set_num_threads(1)
    env = make_env(args.env)
    q = make_network(int(env.action_space.n)).requires_grad_(False)
    rng = np.random.default_rng([args.seed, index])
    epsilon = 0.4 ** (1 + 3 * index / max(args.actors - 1, 1))
    obs, _ = env.reset(seed=args.seed + index)
    values = values_of(q, obs[None])[0]
    weights = None
    score = 0.0
    for step in range(1 << 62):
        if step % 200 == 0 and (weights := ray.get(board.read.remote())) is not None:
            nn.utils.vector_to_parameters(torch.tensor(weights), q.parameters())
        if weights is None:
            if step % 8 == 0:  # Before there is a policy, holding an action for a while explores further.
                action = int(rng.integers(len(values)))
        else:
            action = int(rng.integers(len(values)) if rng.random() < epsilon else values.argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        next_values = values_of(q, next_obs[None])[0]
        error = np.sign(reward) + GAMMA * (not terminated) * next_values.max().item() - values[action].item()
        writer.add(obs, action, np.sign(reward), next_obs, terminated, truncated, priority=abs(error))
        obs = next_obs
        values = next_values
        score += reward
        if terminated or truncated:
            print(f"actor {index}, epsilon {epsilon:.3f}, step {step + 1:,}: score {score:g}", flush=True)
            obs, _ = env.reset()
            values = values_of(q, obs[None])[0]
            score = 0.0


@ray.remote(num_cpus=0, max_retries=0)
def learn(args, shard, board, meeting_file):
    """Returns the final weights, which are the same in every learner."""
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    # The learners meet through a file and talk on loopback. On a cluster, give them an address instead.
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    distributed.init_process_group("gloo", meeting_file, rank=shard.rank, world_size=args.learners)
    network = make_network(int(shard.action_space.n))
    target = copy.deepcopy(network)
    q = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(q.parameters(), 5e-4, fused=True)
    steps = args.steps / args.learners - args.min_size
    with shard.on("cpu") as tensors:
        for update in range(int(steps * args.samples_per_insert / BATCH_SIZE)):
            batch = tensors.sample(BATCH_SIZE, n_steps=5)
            with torch.no_grad():
                wanted = batch.reward + batch.discount * values_of(target, batch.next_obs).amax(1)
            errors = values_of(q, batch.obs).gather(1, batch.action[:, None])[:, 0] - wanted
            optimizer.zero_grad()
            (batch.weight * errors**2).mean().backward()
            optimizer.step()
            tensors.update_priorities(batch.id, errors.detach().abs())
            if update % 125 == 0:
                target.load_state_dict(network.state_dict())
            if update % 25 == 0 and shard.rank == 0:
                board.post.remote(nn.utils.parameters_to_vector(network.parameters()).detach().numpy())
    distributed.destroy_process_group()
    return nn.utils.parameters_to_vector(network.parameters()).detach().numpy()


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--env", default="ALE/Pong-v5")
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--learners", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5_000_000, help="over all actors")
    parser.add_argument("--min-size", type=int, default=10_000, help="of each shard")
    parser.add_argument("--samples-per-insert", type=float, default=4)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    bank = Bank.for_env(
        make_env(args.env), 1_000_000, prioritized=True, gamma=GAMMA, seed=args.seed, threads=1
    )
    limit = {"samples_per_insert": args.samples_per_insert, "min_size": args.min_size}
    with SharedBank(bank, n_shards=args.learners, **limit) as shared, tempfile.TemporaryDirectory() as folder:
        board = Board.remote()
        meeting_file = Path(folder, "learners").as_uri()
        actors = [act.remote(index, args, shared.writer(), board) for index in range(args.actors)]
        learners = [
            learn.remote(args, shared.shard(rank), board, meeting_file) for rank in range(args.learners)
        ]
        try:
            ray.get(ray.wait(actors + learners)[0])  # An actor ends only with an error.
            weights = ray.get(learners)
            counts = shared.counts()
        finally:
            for task in actors + learners:
                ray.cancel(task, force=True)
    for rank, each in enumerate(counts):
        print(f"shard {rank}: {each['inserted']:,} transitions inserted, {each['sampled']:,} sampled")
    return weights, counts


if __name__ == "__main__":
    main()
