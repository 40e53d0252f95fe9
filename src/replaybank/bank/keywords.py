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
    reward_space: spaces.Box | None
    fields: Mapping[str, spaces.Space] | None


class ForCopy(_NewBank, total=False):
    capacity: int | None


class ForDraws(TypedDict, total=False):
    beta: float
    normalize: str
    keys: Collection[Any] | None
    newest: int | None


class ForTransitions(ForDraws, total=False):
    n_steps: int
    gamma: float | None


class ForSequences(ForDraws, total=False):
    cross_episodes: bool


class ForEpisodes(TypedDict, total=False):
    keys: Collection[Any] | None
    pad: str
    newest: int | None


class ForWindows(ForDraws, total=False):
    obs: Offsets | Mapping[Any, Offsets]
    action: Offsets
    reward: Offsets
    fields: Offsets
    pad: str
