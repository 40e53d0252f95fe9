"""Fills buffers before training."""

import math
from typing import Any

import gymnasium as gym
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from replaybank._arguments import whole_number
from replaybank.collection import (
    MAX_GAME_STEPS,
    Collector,
    EpisodeQuota,
    StepBudget,
    as_vec_env,
    list_buffers,
    open_sink,
    play,
)
from replaybank.collection.goals import Goal, whole_rows
from replaybank.collection.sink import Sink
from replaybank.collection.training_envs import take_over

__all__ = ["warm_up"]


def warm_up(
    buffer: Any,
    n_envs: int,
    warmup_env: VecEnv | gym.Env,
    warmup_model: Any,
    warmup_episodes: int | None = None,
    mean_ep_len: float | None = None,
    *,
    warmup_steps: int | None = None,
    deterministic: bool = True,
    max_game_steps: int | None = MAX_GAME_STEPS,
    seed: int | None = None,
) -> tuple[list[float], list[float]]:
    """Fill buffers before training. Then set `model.learning_starts = 0`, or `learn()` warms up again.

    A replay buffer gets what `learn()` would store: raw observations and rewards under `VecNormalize`,
    continuous actions scaled to [-1, 1], the terminal observation as `next_obs`, and `done` at each lost
    life. Channel-last images are transposed for a channel-first buffer. Rollout buffers are refused, since
    they need the values of the policy being trained.

    With more environments than `n_envs`, groups of them take turns to write consecutive steps, of which at
    most 128 MiB wait in memory. A gap is marked around each turn and each call, so that no n-step return or
    HER episode crosses it. In SB3's `NStepReplayBuffer` the last row becomes a timeout, or `done` if it does
    not handle timeouts. Under `optimize_memory_usage` it becomes `done`, and HER's trajectory is truncated.

    A record buffer gets one full episode after another, with unscaled actions, and no features. Its `res`
    must be the observation's, and it keeps the newest `ch_num` channels of a stack, or of the first entry of
    a `Dict` that fits. With several environments, an episode is recorded in pieces if it passes 4,096 steps
    or its share of 128 MiB.

    With `warmup_steps`, only the episodes that finish are scored, which favours short ones.

    :param buffer: A replay or record buffer, or an iterable of them.
    :param n_envs: The replay buffers' `n_envs`.
    :param warmup_env: A vector of `n_envs` environments, or of a multiple of that. It stays open.
    :param warmup_model: Anything with SB3's `predict`. None acts at random. `VecNormalize` then updates its
        statistics, as in SB3's own warm-up.
    :param warmup_episodes: The number of full episodes to collect.
    :param mean_ep_len: Without `warmup_episodes`, collect as many episodes of this length as would fill 90%
        of the smallest buffer, and at least one.
    :param warmup_steps: Instead of either, collect exactly this many transitions in all. It must be a
        multiple of the number of environments.
    :param deterministic: Passed to `predict`.
    :param max_game_steps: A full episode that reaches this length counts with its score so far, as a
        `CutScore`. None sets no limit. It does not apply with `warmup_steps`.
    :param seed: Seeds the environments and random actions.
    :returns: The scores of the full episodes, and the seconds that each buffer spent in `add`.
    :raises ValueError: If no length is given, a buffer does not fit the environment, or a model's `learn` is
        stepping it.

    Example::

        warm_up(model.replay_buffer, env.num_envs, env, None, warmup_steps=100)
        model.learning_starts = 0
    """
    env = as_vec_env(warmup_env)
    buffers = list_buffers(buffer)
    _check_n_envs(whole_number("n_envs", n_envs, 1), env, buffers)
    collector = Collector(
        env, warmup_model, deterministic=deterministic, update_statistics=warmup_model is None
    )
    sinks = [open_sink(each, collector) for each in buffers]
    goal = warmup_goal(sinks, env.num_envs, warmup_episodes, mean_ep_len, warmup_steps, max_game_steps)
    take_over(env)
    return play(collector, goal, sinks, label="Warming up", seed=seed)


def warmup_goal(
    sinks: list[Sink],
    n_envs: int,
    episodes: int | None,
    mean_ep_len: float | None,
    steps: int | None,
    max_game_steps: int | None,
) -> Goal:
    """The goal that these arguments of `warm_up` describe."""
    if steps is not None:
        if episodes is not None or mean_ep_len is not None:
            raise ValueError("Give warmup_steps alone, without warmup_episodes or mean_ep_len.")
        return StepBudget(whole_rows("warmup_steps", steps, n_envs))
    count = _episodes_to_fill(sinks, mean_ep_len) if episodes is None else episodes
    return EpisodeQuota(whole_number("warmup_episodes", count, 1), n_envs, max_game_steps)


def _check_n_envs(n_envs: int, env: VecEnv, buffers: list[Any]) -> None:
    for buffer in buffers:
        if isinstance(buffer, ReplayBuffer) and buffer.n_envs != n_envs:
            raise ValueError(
                f"n_envs is {n_envs}, but the buffer has n_envs={buffer.n_envs}. Pass the buffer's."
            )
    if env.num_envs % n_envs:
        raise ValueError(
            f"warmup_env has {env.num_envs} environments, which cannot fill a buffer with n_envs={n_envs}. "
            f"Use {n_envs} environments or a multiple of it."
        )


def _episodes_to_fill(sinks: list[Sink], mean_ep_len: float | None) -> int:
    if mean_ep_len is None:
        raise ValueError("Say how long to warm up: give warmup_episodes, mean_ep_len or warmup_steps.")
    if not 0 < mean_ep_len < math.inf:
        raise ValueError(f"mean_ep_len must be a positive number of steps, not {mean_ep_len}.")
    capacities = [sink.capacity for sink in sinks if sink.capacity is not None]
    if not capacities:
        raise ValueError("mean_ep_len needs a buffer with a capacity to fill. Give warmup_episodes instead.")
    return max(int(9 * min(capacities) // (10 * mean_ep_len)), 1)
