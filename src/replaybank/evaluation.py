"""Scores a model over whole games."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from replaybank._arguments import whole_number
from replaybank.collection import (
    MAX_GAME_STEPS,
    Collector,
    GameQuota,
    as_vec_env,
    list_buffers,
    open_sink,
    play,
)
from replaybank.collection.scores import process_outcome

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
    """Play `n_eps` new games, shared evenly among the environments.

    Args:
        n_eps: How many games. A lost life does not end one.
        eval_env: An SB3 vector environment, or one Gymnasium environment.
        model: Anything with SB3's `predict`. None plays at random.
        close_env: Whether to close `eval_env` after playing.
        buffer: A replay or record buffer, or an iterable of them, to receive every step.
        deterministic: Passed to `predict`.
        max_game_steps: A game this long is scored as it stands, with a warning. None sets no limit.
        seed: Seeds the environments and random actions.

    Returns:
        The `n_eps` scores, unclipped and unnormalised, and the seconds that each buffer spent in `add`.
    """
    env = as_vec_env(eval_env)
    goal = GameQuota(whole_number("n_eps", n_eps, 1), env.num_envs, max_game_steps)
    collector = Collector(env, model, deterministic=deterministic)
    sinks = [open_sink(each, collector) for each in list_buffers(buffer)]
    try:
        return play(collector, goal, sinks, label="Evaluating", seed=seed)
    finally:
        if close_env:
            env.close()
