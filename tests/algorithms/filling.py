"""Filling replay buffers with random play, and comparing what they sample."""

import numpy as np
import torch as th

from replaybank.collection.step import with_terminal_rows


def empty(cls, env, rows=20, **kwargs):
    if "Her" in cls.__name__:
        kwargs["env"] = env
    spaces = env.observation_space, env.action_space
    return cls(rows * env.num_envs, *spaces, device="cpu", n_envs=env.num_envs, **kwargs)


def play(env, steps, *buffers, seed=0):
    """Reset, and add `steps` rows to each buffer. Box actions are stored in [-1, 1], as SB3 has them."""
    env.seed(seed)
    env.action_space.seed(seed)
    obs = env.reset()
    for _ in range(steps):
        actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        reached, rewards, dones, infos = env.step(actions)
        stored = actions / 2 if actions.dtype.kind == "f" else actions
        for buffer in buffers:
            buffer.add(obs, with_terminal_rows(reached, dones, infos), stored, rewards, dones, infos)
        obs = reached
    return buffers[0]


def assert_same_samples(one, other):
    batches = []
    for buffer in (one, other):
        np.random.seed(0)
        batches.append(tuple(buffer.sample(200))[:6])
    assert [field is None for field in batches[0]] == [field is None for field in batches[1]]
    th.testing.assert_close(*([f for f in batch if f is not None] for batch in batches), rtol=0, atol=0)
