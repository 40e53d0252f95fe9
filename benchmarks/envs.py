"""Steps per second and start-up time of each route from the emulator to SB3: `python -m benchmarks.envs`.

Every route plays the same random actions with the standard preprocessing. Start-up runs from the call that
builds the vector to its first observations, in a fresh process, after the imports.
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

import ale_py
import envpool
import numpy as np
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecTransposeImage
from tqdm import tqdm

from replaybank import make_env
from replaybank.envs.games import find_game, silence_emulator


def sb3(env_id, n_envs, vec_env_cls):
    import_then_id = f"ale_py:{env_id}"
    return VecTransposeImage(
        VecFrameStack(make_atari_env(import_then_id, n_envs, 0, vec_env_cls=vec_env_cls), 4)
    )


def bare_ale(env_id, n_envs):
    # Same-step resets, so that no step is counted which only resets.
    return ale_py.AtariVectorEnv(find_game(env_id).kwargs["game"], n_envs, autoreset_mode="SameStep")


def bare_envpool(env_id, n_envs):
    return envpool.make_gymnasium(env_id.replace("NoFrameskip-v4", "-v5"), num_envs=n_envs, seed=0)


ROUTES = {
    "DummyVecEnv": lambda env_id, n_envs: sb3(env_id, n_envs, DummyVecEnv),
    "SubprocVecEnv": lambda env_id, n_envs: sb3(env_id, n_envs, SubprocVecEnv),
    "ours, sb3": lambda env_id, n_envs: make_env(env_id, n_envs, seed=0),
    "bare ale-py": bare_ale,
    "ours, ale": lambda env_id, n_envs: make_env(env_id, n_envs, seed=0, backend="ale"),
    "bare EnvPool": bare_envpool,
    "ours, envpool": lambda env_id, n_envs: make_env(env_id, n_envs, seed=0, backend="envpool"),
}

# Name, route, the peers whose best it is compared with, and the ratio that it must reach.
RATIOS = [
    ("ale / bare ale-py", "ours, ale", ["bare ale-py"], 0.93),
    ("envpool / bare EnvPool", "ours, envpool", ["bare EnvPool"], 0.93),
    ("ale / the better SB3 class", "ours, ale", ["DummyVecEnv", "SubprocVecEnv"], 1.7),
]


def start(route, game, n_envs):
    env = ROUTES[route](f"{game}NoFrameskip-v4", n_envs)
    env.reset(**({"seed": 0} if route == "bare ale-py" else {}))
    return env


def start_up_seconds(route, game, n_envs):
    """In a fresh process, because a second set of workers would find the fork server already warm."""
    options = ["--time-start", route, "--games", game, "--n-envs", str(n_envs)]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.envs", *options], capture_output=True, check=True
    )
    return float(result.stdout)


def steps_per_second(env, actions):
    began = time.perf_counter()
    for row in actions:
        env.step(row)
    return actions.size / (time.perf_counter() - began)


def measure_speeds(game, args):
    """For each route, its speed in every round. The routes take turns, in an order that changes."""
    envs = {route: start(route, game, args.n_envs) for route in ROUTES}
    rng = np.random.default_rng(0)
    speeds = {route: [] for route in ROUTES}
    for _ in tqdm(range(args.rounds), desc=game, disable=None, leave=False):
        actions = rng.integers(envs["DummyVecEnv"].action_space.n, size=(args.steps, args.n_envs))
        for route in rng.permutation(list(ROUTES)):
            speeds[route].append(steps_per_second(envs[route], actions))
    for env in envs.values():
        env.close()
    return speeds


def print_table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["Pong", "Breakout", "Seaquest"])
    parser.add_argument("--n-envs", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100, help="steps of the whole vector in one round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--starts", type=int, default=1, help="start-ups of each route and game; 0 skips them"
    )
    parser.add_argument("--time-start", choices=ROUTES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    silence_emulator()
    if args.time_start:
        began = time.perf_counter()
        env = start(args.time_start, args.games[0], args.n_envs)
        print(time.perf_counter() - began)
        env.close()
        return

    print(f"{args.n_envs} environments, {os.cpu_count()} cores, medians of {args.rounds} rounds.")
    speeds = [measure_speeds(game, args) for game in args.games]
    rows = {route: [f"{median(game[route]):,.0f}" for game in speeds] for route in ROUTES}
    print_table("steps per second", args.games, rows)

    rows = {}
    for name, route, peers, target in RATIOS:
        ratios = [min(median(np.divide(game[route], game[peer])) for peer in peers) for game in speeds]
        rows[name] = [*(f"{ratio:.2f}" for ratio in ratios), f"{target}"]
    print_table("ratio within a round", [*args.games, "must reach"], rows)

    if args.starts:
        rows = {route: [] for route in ROUTES}
        for game in args.games:
            for route in tqdm(ROUTES, desc=f"{game} start-up", disable=None, leave=False):
                seconds = median(start_up_seconds(route, game, args.n_envs) for _ in range(args.starts))
                rows[route].append(f"{seconds:.2f}")
        print_table("seconds to start", args.games, rows)


if __name__ == "__main__":
    main()
