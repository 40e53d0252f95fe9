"""DQN in JAX, with prioritized replay from a Bank and batches that are decoded in the background.

It learns FrozenLake from colour frames. It needs jax, flax and optax, and does not import torch.
"""

import argparse

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import wrappers

from replaybank import Bank


def make_env(name):
    options = {"is_slippery": False} if name.startswith("FrozenLake") else {}
    env = wrappers.AddRenderObservation(gym.make(name, render_mode="rgb_array", **options))
    return wrappers.RecordEpisodeStatistics(wrappers.ResizeObservation(env, (32, 32)), buffer_length=50)


class QNetwork(nn.Module):
    n_actions: int

    @nn.compact
    def __call__(self, frames):
        x = nn.relu(nn.Conv(16, (4, 4), strides=4)(frames / 255 - 0.5))
        x = nn.relu(nn.LayerNorm()(nn.Dense(128)(x.reshape(len(x), -1))))
        return nn.Dense(self.n_actions)(x)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="FrozenLake-v1", help="one that renders, with discrete actions")
    parser.add_argument("--steps", type=int, default=6_000)
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--learning-starts", type=int, default=2_000)
    parser.add_argument("--target-every", type=int, default=100, help="steps between target updates")
    parser.add_argument("--gamma", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    rng = np.random.default_rng(args.seed)
    env = make_env(args.env)
    obs, _ = env.reset(seed=args.seed)

    bank = Bank.for_env(env, args.capacity, prioritized=True, seed=args.seed)
    batches = bank.batches(32, n_steps=3, gamma=args.gamma, beta=0.5, normalize="batch")

    network, optimizer = QNetwork(int(env.action_space.n)), optax.adam(5e-4)
    params = target = jax.jit(network.init)(jax.random.key(args.seed), obs[None])
    optimizer_state = optimizer.init(params)

    @jax.jit
    def best_action(params, obs):
        return network.apply(params, obs[None]).argmax()

    @jax.jit
    def update(params, target, optimizer_state, batch):  # a Batch is a named tuple, so JAX takes it whole
        wanted = batch.reward + batch.discount * network.apply(target, batch.next_obs).max(1)

        def loss_and_errors(params):
            errors = network.apply(params, batch.obs)[jnp.arange(len(wanted)), batch.action] - wanted
            return jnp.mean(batch.weight * optax.huber_loss(errors)), jnp.abs(errors)

        (loss, errors), gradients = jax.value_and_grad(loss_and_errors, has_aux=True)(params)
        changes, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(params, changes), optimizer_state, loss, errors

    losses = []
    for step in range(1, args.steps + 1):
        epsilon = np.interp(step - args.learning_starts, [0, args.steps / 3], [1, 0.02])
        action = rng.integers(network.n_actions) if rng.random() < epsilon else best_action(params, obs)
        next_obs, reward, terminated, truncated, _ = env.step(int(action))
        bank.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs

        if step >= args.learning_starts:
            batch = next(batches)
            params, optimizer_state, loss, errors = update(params, target, optimizer_state, batch)
            bank.update_priorities(batch.id, errors + 1e-3)
            losses.append(float(loss))
        if step % args.target_every == 0:
            target = params
        if step % max(args.steps // 10, 1) == 0 and env.return_queue:
            print(f"step {step:,}: score {np.mean(env.return_queue):.2f}")

    env.close()
    return bank, losses


if __name__ == "__main__":
    main()
