"""Train DQN on CartPole while Ray workers play, and score it on the same workers."""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN

from replaybank import CompressedReplayBuffer
from replaybank.adapters.ray import Workers


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--address", help="the Ray cluster to join (default: start a local Ray)")
    arguments = parser.parse_args(argv)

    env_fn = partial(gym.make, "CartPole-v1")
    model = DQN(
        "MlpPolicy",
        env_fn(),  # The model takes its spaces from this one. Only the workers' copies are played.
        learning_rate=2e-3,
        buffer_size=10_000,
        learning_starts=500,
        batch_size=64,
        gamma=0.98,
        target_update_interval=100,
        exploration_fraction=0.3,
        replay_buffer_class=CompressedReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3, "gamma": 0.98},
        seed=0,
        device="cpu",
    )
    # CartPole is learnt in a few thousand steps, so the runs are short and the weights are sent often.
    with Workers(env_fn, arguments.workers, address=arguments.address, run_length=64) as workers:
        before, _ = workers.eval_model(10, model, seed=0)
        workers.learn(model, arguments.steps, sync_interval=128)
        after, _ = workers.eval_model(10, model, seed=0)
    print(
        f"Mean score: {np.mean(before):.0f} at first, {np.mean(after):.0f} after {model.num_timesteps} steps"
    )


if __name__ == "__main__":
    main()
