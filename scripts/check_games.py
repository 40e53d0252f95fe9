"""Make and step every ALE id on every back end. Each must play, or be refused with a reason.

Run it after upgrading ale-py or EnvPool. It takes about ten minutes, so CI does not:

    python scripts/check_games.py [--backend ale] [ID ...]
"""

import argparse
import sys
import traceback
from collections import Counter
from contextlib import closing

import gymnasium as gym
import numpy as np

from replaybank import make_env
from replaybank.envs.factory import BACKENDS, is_atari
from replaybank.envs.games import ale

STEPS = 20


def play(env):
    """Take every action at least once, and check what comes back."""
    observations = [env.reset()]
    for step in range(STEPS):
        after, rewards, _, _ = env.step(np.array([step % env.action_space.n]))
        assert rewards[0] in (-1, 0, 1), f"unclipped reward {rewards[0]}"
        observations.append(after)
    assert all(batch[0] in env.observation_space for batch in observations), "observation outside its space"
    assert np.ptp(observations, axis=(-2, -1)).any(), "every frame is blank"


def check(env_id, backend):
    """Return "plays", "refused" or "FAILED", and the reason."""
    try:
        try:
            env = make_env(env_id, 1, seed=0, backend=backend)
        except ValueError as error:
            if env_id not in str(error):  # Not one of our refusals, which name the id.
                raise
            return "refused", str(error)
        with closing(env):
            play(env)
    except Exception:
        return "FAILED", traceback.format_exc()
    return "plays", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ids", nargs="*", metavar="ID", help="by default, every registered ALE id")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="by default, all of them")
    arguments = parser.parse_args()
    ale()  # registers the ids
    totals = Counter()
    for env_id in arguments.ids or sorted(filter(is_atari, gym.registry)):
        for backend in arguments.backend or BACKENDS:
            # Printed first, so that the last line names the culprit if an emulator aborts the process.
            print(env_id, backend, end=" ", flush=True)
            result, reason = check(env_id, backend)
            print(result, reason, flush=True)
            totals[backend, result] += 1
    for (backend, result), count in sorted(totals.items()):
        print(f"{backend}: {count} {result}")
    return int(any(result == "FAILED" for _, result in totals))


if __name__ == "__main__":
    sys.exit(main())
