"""DQN and PPO from end to end, on SB3's buffer and on ours: `python -m benchmarks.training`.

Each run is a fresh process with the standard Atari settings, and the two buffers alternate. Wall times on a
shared machine vary by more than the buffers differ, so the time spent inside the buffer is given too.
"""

import argparse
import hashlib
import json
import resource
import subprocess
import sys
from collections.abc import Iterator
from statistics import median
from time import perf_counter
from typing import Any

from stable_baselines3 import DQN, PPO

import replaybank
from benchmarks.measure import begin, table


def build(algo: str, ours: bool, game: str, steps: int) -> tuple[Any, Any]:
    env = replaybank.make_env(f"{game}NoFrameskip-v4", 8, seed=0, backend="ale")
    if algo == "DQN":
        cls = replaybank.CompressedReplayBuffer if ours else None
        # Eight environments, and two gradient steps after each step of them: one for every four transitions.
        settings = {"learning_starts": steps * 3 // 4, "train_freq": 1, "gradient_steps": 2}
        model: Any = DQN(
            "CnnPolicy", env, buffer_size=steps, replay_buffer_class=cls, seed=0, device="cpu", **settings
        )
        return model, model.replay_buffer
    cls = replaybank.CompressedRolloutBuffer if ours else None
    model = PPO(
        "CnnPolicy",
        env,
        n_steps=128,
        n_epochs=4,
        batch_size=256,
        rollout_buffer_class=cls,
        seed=0,
        device="cpu",
    )
    return model, model.rollout_buffer


def clock(buffer: Any, spent: list[float]) -> None:
    """Note in `spent` the time of every call to the buffer."""

    def timed(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result = perf_counter(), method(*args, **kwargs)
            spent.append(perf_counter() - start)
            return result

        return call

    def get(batch_size: int) -> Iterator[Any]:
        yield from iter(timed(type(buffer).get(buffer, batch_size).__next__), None)

    for name in {"add", "sample", "reset"}:
        setattr(buffer, name, timed(getattr(buffer, name)))
    buffer.get = get


def train(algo: str, ours: bool, game: str, steps: int) -> dict[str, Any]:
    (model, buffer), spent = build(algo, ours, game, steps), []
    clock(buffer, spent)
    start = perf_counter()
    model.learn(steps)
    seconds = perf_counter() - start
    weights = hashlib.sha256(model.policy.parameters_to_vector().tobytes()).hexdigest()[:8]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": seconds, "buffer": sum(spent), "peak": peak, "weights": weights}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="MsPacman")
    parser.add_argument("--dqn-steps", type=int, default=20_000, help="three quarters are the warm-up")
    parser.add_argument("--ppo-steps", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(train(*json.loads(args.one))))
        return
    begin()
    rows = []
    for algo, steps in (("DQN", args.dqn_steps), ("PPO", args.ppo_steps)):
        runs: dict[bool, list[Any]] = {False: [], True: []}
        for ours in [False, True] * args.rounds:
            command = [
                sys.executable,
                "-m",
                "benchmarks.training",
                "--one",
                json.dumps([algo, ours, args.game, steps]),
            ]
            runs[ours].append(json.loads(subprocess.check_output(command)))
        for ours, found in runs.items():
            medians = [median(run[key] for run in found) for key in ("seconds", "buffer", "peak")]
            weights = ", ".join(sorted({run["weights"] for run in found}))
            rows.append([f"{algo}, {steps:,} steps", "replaybank" if ours else "SB3", *medians, weights])
    table(
        ["run", "buffer", "wall, s", "in the buffer, s", "peak memory, MiB", "hash of the final weights"],
        rows,
    )


if __name__ == "__main__":
    main()
