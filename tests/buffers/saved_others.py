"""The pickles in tests/data that have no snapshot: rollout buffers and Tianshou's buffer.

`python -m tests.buffers.saved_others FOLDER NAME...` writes them. Those of a released version are never
rewritten.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch as th

import replaybank
from tests.play import DictPlay, Play


def rollout(cls=replaybank.CompressedDictRolloutBuffer, steps=6):
    play = DictPlay(n_envs=2)
    buffer = play.build(cls, 6)
    for _ in range(steps):
        obs, _, actions, rewards, dones, _ = play.step()
        buffer.add(obs, actions, rewards, dones, th.zeros(2), th.zeros(2))
    return buffer


def tianshou(cls=None):
    """Three environments, of which the last sits out so many steps that its transitions had to be moved."""
    from tianshou.data import Batch

    from replaybank.adapters.tianshou import CompressedVectorReplayBuffer

    play, buffer = Play(n_envs=3), (cls or CompressedVectorReplayBuffer)(18, 3)
    for step in range(14):
        obs, obs_next, act, rew, done, _ = play.step()
        ids = np.arange(2 if 3 < step < 12 else 3)
        batch = Batch(obs=obs, act=act, rew=rew, terminated=done, truncated=done & False, obs_next=obs_next)
        buffer.add(batch[ids], ids)
    return buffer


BUILDERS = {"rollout": rollout, "tianshou": tianshou}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        (Path(sys.argv[1]) / f"{name}.pkl").write_bytes(pickle.dumps(BUILDERS[name]()))
