"""One step of a vector environment, as a replay buffer wants it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

# An array, or a dict of arrays for a `Dict` space.
Observations = Any


def map_arrays(function: Callable[[np.ndarray], Any], obs: Observations) -> Observations:
    """Apply `function` to an observation, or to each entry of a `Dict` observation."""
    return {key: function(value) for key, value in obs.items()} if isinstance(obs, dict) else function(obs)


def with_terminal_rows(obs: Observations, dones: np.ndarray, infos: list[dict[str, Any]]) -> Observations:
    """The observations that a step led to: `obs`, with the terminal one wherever it shows a reset."""
    ended = [env for env in np.flatnonzero(dones) if infos[env].get("terminal_observation") is not None]
    if not ended:
        return obs
    reached = map_arrays(np.array, obs)
    for env in ended:
        terminal = infos[env]["terminal_observation"]
        if isinstance(reached, dict):
            for key, rows in reached.items():
                rows[env] = terminal[key]
        else:
            reached[env] = terminal
    return reached


class Source(Protocol):
    """The shape of the steps that something plays: a `Collector`, or workers elsewhere."""

    num_envs: int
    observation_space: spaces.Space
    action_space: spaces.Space


@dataclass(frozen=True)
class Step:
    """One transition from each environment. Nothing in it is normalised, or changed by a later step."""

    obs: Observations
    next_obs: Observations
    actions: np.ndarray
    """As the environment received them."""
    rewards: np.ndarray
    dones: np.ndarray
    """True at the end of an episode, which may be only a lost life."""
    infos: list[dict[str, Any]]
    game_over: np.ndarray
    scores: np.ndarray
    """The score of the whole game where `game_over`, and `nan` elsewhere."""
