"""A trained agent's curve, and the bytes of its play: `python -m benchmarks.trained_play RUN_FOLDER`."""

import argparse
import csv
import json
from pathlib import Path
from statistics import mean, stdev

from matplotlib.figure import Figure
from stable_baselines3 import DQN, PPO

import replaybank
from benchmarks.measure import table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="an Atari run of `replaybank train`, with dqn or ppo")
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--games", type=int, default=32, help="episodes to score")
    parser.add_argument("--chart", help="write a PNG of the curve here")
    args = parser.parse_args()
    settings = json.loads((args.run / "run.json").read_text())["settings"]
    trained = {"dqn": DQN, "ppo": PPO}[settings["algo"]].load(args.run / "model.zip")

    rows = []
    for name, model in (("random", None), ("trained", trained)):
        env = replaybank.make_env(settings["env_id"], 8, seed=1000, backend=settings["backend"])
        buffer = replaybank.CompressedReplayBuffer(
            args.steps, env.observation_space, env.action_space, n_envs=8
        )
        replaybank.warm_up(buffer, 8, env, model, warmup_steps=args.steps, deterministic=False)
        scores, _ = replaybank.eval_model(args.games, env, model, deterministic=False)
        rows.append([name, mean(scores), stdev(scores) / len(scores) ** 0.5, buffer.nbytes / args.steps])
    table(["play", f"mean of {args.games} episodes", "its standard error", "bytes per transition"], rows)

    if args.chart:
        with (args.run / "progress.csv").open() as file:
            logged = [row for row in csv.DictReader(file) if row["rollout/ep_rew_mean"]]
        figure = Figure(figsize=(6, 2.6), layout="constrained")
        axes = figure.subplots()
        curve = [
            [float(row[key]) for row in logged] for key in ("time/total_timesteps", "rollout/ep_rew_mean")
        ]
        axes.plot(*curve, color="#1f6fb2", label=f"{settings['algo'].upper()}, mean of the last 100 episodes")
        axes.axhline(rows[0][1], color="grey", linestyle="--", label="random play")
        axes.set(xlabel="steps", ylabel="score", title=settings["env_id"], ylim=(0, None))
        axes.legend(frameon=False)
        figure.savefig(args.chart, dpi=100)


if __name__ == "__main__":
    main()
