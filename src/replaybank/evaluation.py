"""Scores a model over full episodes."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from replaybank._arguments import whole_number
from replaybank.collection import (
    MAX_GAME_STEPS,
    Collector,
    EpisodeQuota,
    as_vec_env,
    list_buffers,
    open_sink,
    play,
)
from replaybank.collection.scores import process_outcome
from replaybank.collection.training_envs import take_over

__all__ = ["eval_model", "process_outcome"]


def eval_model(
    n_eps: int,
    eval_env: VecEnv | gym.Env,
    model: Any,
    close_env: bool = True,
    buffer: Any = None,
    *,
    deterministic: bool = True,
    max_game_steps: int | None = MAX_GAME_STEPS,
    seed: int | None = None,
) -> tuple[list[float], list[float]]:
    """Score a model over full episodes, shared evenly among the environments.

    A full episode lasts from reset to game over: a lost life does not end it.

    Buffers get steps as in `warm_up`, also from environments that have finished their share. A stochastic
    policy draws from the generators that SB3 seeds.

    :param n_eps: The number of full episodes.
    :param eval_env: An SB3 vector environment, or one Gymnasium environment. It is reset first.
    :param model: Anything with SB3's `predict`. None acts at random.
    :param close_env: Whether to close `eval_env` afterwards.
    :param buffer: A replay or record buffer, or an iterable of them, to receive every step.
    :param deterministic: Passed to `predict`.
    :param max_game_steps: A full episode that reaches this length counts with its score so far, as a
        `CutScore`. None sets no limit.
    :param seed: Seeds the environments and random actions.
    :returns: The `n_eps` scores, unclipped and unnormalised, and the seconds that each buffer spent in `add`.
    :raises ValueError: If a buffer does not fit the environment, or a model's `learn` is stepping it. Nothing
        has been stepped or stored.

    Example::

        scores, _ = eval_model(2, env, model)
    """
    env = as_vec_env(eval_env)
    goal = EpisodeQuota(whole_number("n_eps", n_eps, 1), env.num_envs, max_game_steps)
    collector = Collector(env, model, deterministic=deterministic)
    sinks = [open_sink(each, collector) for each in list_buffers(buffer)]
    take_over(env)
    try:
        return play(collector, goal, sinks, label="Evaluating", seed=seed)
    finally:
        if close_env:
            env.close()
