"""Train PPO on CartPole from a loop of your own, as you would with a robot or a simulator."""

import argparse

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO

from replaybank import StepAgent, eval_model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_240)
    steps = parser.parse_args(argv).steps

    env = gym.make("CartPole-v1")
    # The model takes its spaces from the environment. The agent never resets or steps it.
    model = PPO("MlpPolicy", env, n_steps=256, learning_rate=1e-3, seed=0, device="cpu")
    agent = StepAgent(model, total_timesteps=steps)

    obs, _ = env.reset(seed=0)
    while not agent.finished:
        action = agent.act(obs)
        obs, reward, terminated, truncated, info = env.step(action)
        agent.observe(obs, reward, terminated, truncated, info)
        if terminated or truncated:
            obs, _ = env.reset()

    scores, _ = eval_model(5, env, model, seed=0)
    print(f"Mean score after {model.num_timesteps} steps: {np.mean(scores):.0f}")


if __name__ == "__main__":
    main()
