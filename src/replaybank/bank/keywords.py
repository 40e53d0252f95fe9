"""The keywords that methods take as `**options`, for type checkers."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

Path = str | os.PathLike[str]
Offsets = Sequence[int] | np.ndarray


class _NewBank(TypedDict, total=False):
    n_envs: int | None
    autoreset: str | AutoresetMode | None
    prioritized: bool
    alpha: float
    gamma: float
    seed: int | None
    threads: int | None
    directory: Path | None


class ForEnv(_NewBank, total=False):
    observation_space: spaces.Space
    action_space: spaces.Space
    fields: Mapping[str, spaces.Space] | None


class ForCopy(_NewBank, total=False):
    capacity: int | None


class ForWeights(TypedDict, total=False):
    beta: float
    normalize: str


class ForTransitions(ForWeights, total=False):
    n_steps: int
    gamma: float | None


class ForSequences(ForWeights, total=False):
    cross_episodes: bool


class ForWindows(ForWeights, total=False):
    obs: Offsets
    action: Offsets
    reward: Offsets
    fields: Offsets
    keys: Collection[Any] | None
    pad: str
