"""One step of a vector environment, in the form that a replay buffer stores."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from replaybank.envs.batches import set_row
from replaybank.schema.tree import mapped

# An array, or a dict of arrays for a `Dict` space.
Observations = Any


def with_terminal_rows(obs: Observations, dones: np.ndarray, infos: list[dict[str, Any]]) -> Observations:
    """A step's next observations: `obs`, with the terminal observation wherever an episode ended."""
    ended = [
        env for env in np.flatnonzero(dones).tolist() if infos[env].get("terminal_observation") is not None
    ]
    if not ended:
        return obs
    reached = mapped(np.array, obs)
    for env in ended:
        set_row(reached, env, infos[env]["terminal_observation"])
    return reached


class StepSource(Protocol):
    """What produces steps: a `Collector`, or workers on Ray."""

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
    """True at the end of a full episode, which spans all lives."""
    scores: np.ndarray
    """The full episode's score where `game_over`, and `nan` elsewhere."""
